"""Time the trainer's pretraining step beside the yardstick's. The last line printed is JSON."""

import argparse
import dataclasses
import functools
import json
import sys

import torch

from tvlt_fast.benchmark.comparison import Comparison
from tvlt_fast.benchmark.workload import Workload, measure
from tvlt_fast.benchmark.yardstick import ATTENTION
from tvlt_fast.cli.doctor import versions
from tvlt_fast.ranks import pick_device

from .baselines import Peer, has_hugging_face_tvlt, published_batches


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
    show = functools.partial(print, flush=True)
    comparison = Comparison(workload, device, show)
    if args.fast:
        fast = measure(functools.partial(workload.our_step, device, "pretrain-fast"), workload.batch)
        comparison.ours["fast"] = fast
        show(f"{'tvlt-fast, pretrain-fast':40}{fast['samples_per_s']:9.1f} clips/s")
    if not args.no_baseline:
        comparison.time_peers(Peer(compiled=not args.tiny, attention=name) for name in args.attention or ATTENTION)
    for model in ("authors", "hugging-face") if args.published else ():
        if model == "hugging-face" and not has_hugging_face_tvlt():
            print(f"{model}: skipped, as it needs transformers 4.57", file=sys.stderr)
            continue
        for compiled, bf16 in [(False, False), (False, True)] + [(True, True)] * (not args.tiny):
            peer = Peer(model, compiled=compiled, bf16=bf16)
            if result := at_best_batch(peer, workload, device):
                comparison.add(peer, result)
    print(json.dumps(comparison.summary() | {"versions": versions(device)}))
    if comparison.failures:
        sys.exit("A peer failed, so the fastest one may be missing.")


if __name__ == "__main__":
    main()
