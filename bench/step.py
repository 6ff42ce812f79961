"""Time the trainer's pretraining step beside the yardstick's. The last line printed is JSON."""

import argparse
import dataclasses
import functools
import json
import sys

import torch

from tvlt_fast.cli.doctor import versions
from tvlt_fast.ranks import pick_device
from tvlt_kernels import backend_choices

from .baselines import ATTENTION, Peer, has_hugging_face_tvlt, published_batches
from .workload import Workload, measure


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.step", description=__doc__)
    parser.add_argument("--ragged", action="store_true", help="audio from 2 s to the full length")
    parser.add_argument("--no-baseline", action="store_true", help="time our step only")
    parser.add_argument("--fast", action="store_true", help="also the step of pretrain-fast, which does less maths")
    parser.add_argument("--published", action="store_true", help="also the authors' and Hugging Face's models (slow)")
    parser.add_argument(
        "--attention", choices=ATTENTION, action="append", help="the yardstick's back ends to try (all)"
    )
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--frames", type=int, default=8)
    parser.add_argument("--mel-frames", type=int, default=1024)
    parser.add_argument("--audio-patch", choices=["16x16", "2x128"], default="16x16")
    parser.add_argument("--encoder-only", action="store_true", help="one encoder pass, as in fine-tuning")
    parser.add_argument(
        "--tiny", action="store_true", help="a toy model and eager peers, to check the harness anywhere"
    )
    return parser.parse_args(arguments)


def at_best_batch(peer: Peer, workload: Workload, device: torch.device) -> dict | None:
    results = []
    for batch in published_batches(workload.batch):
        smaller = dataclasses.replace(workload, batch=batch)
        try:
            results.append(measure(functools.partial(peer.step, smaller, device), batch) | {"batch": batch})
        except torch.OutOfMemoryError:
            break
    return max(results, key=lambda result: result["samples_per_s"], default=None)


def main(arguments: list[str] | None = None) -> None:
    args = parse(arguments)
    device = pick_device()
    if device.type != "cuda" and not args.tiny:
        sys.exit("This benchmark needs a GPU, and torch sees none. --tiny checks the harness on a CPU.")
    workload = Workload(**{field.name: getattr(args, field.name) for field in dataclasses.fields(Workload)})
    ours = measure(functools.partial(workload.our_step, device), workload.batch)
    print(f"{'tvlt-fast':40}{ours['samples_per_s']:9.1f} clips/s", flush=True)
    backends = {name: choice.backend for name, choice in backend_choices().items()}
    if args.fast:
        ours["fast"] = measure(functools.partial(workload.our_step, device, "pretrain-fast"), workload.batch)
        print(f"{'tvlt-fast, pretrain-fast':40}{ours['fast']['samples_per_s']:9.1f} clips/s", flush=True)

    peers: dict[str, dict] = {}

    def record(peer: Peer, result: dict | None) -> None:
        if result:
            peers[str(peer)] = result | {"speedup": ours["samples_per_s"] / result["samples_per_s"]}
            print(
                f"{peer!s:40}{result['samples_per_s']:9.1f} clips/s; ours is {peers[str(peer)]['speedup']:.2f}x",
                flush=True,
            )

    for attention in [] if args.no_baseline else args.attention or ATTENTION:
        peer = Peer(compiled=not args.tiny, attention=attention)
        record(peer, measure(functools.partial(peer.step, workload, device), workload.batch))
    for model in ("authors", "hugging-face") if args.published else ():
        if model == "hugging-face" and not has_hugging_face_tvlt():
            print(f"{model}: skipped, as it needs transformers 4.57", file=sys.stderr)
            continue
        for compiled, bf16 in [(False, False), (False, True)] + [(True, True)] * (not args.tiny):
            record(Peer(model, compiled, bf16), at_best_batch(Peer(model, compiled, bf16), workload, device))

    summary = ours | {"batch": workload.batch, "mel_frames": sum(workload.mel_lengths)}
    summary |= {"workload": dataclasses.asdict(workload), "peers": peers, "backends": backends}
    print(json.dumps(summary | {"versions": versions(device)}))


if __name__ == "__main__":
    main()
