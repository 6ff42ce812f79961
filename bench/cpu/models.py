"""Time real models on real clips, beside OpenVINO and ONNX Runtime in int8.

    python -m bench.cpu.models VIDEO [--model tvlt-base] [--threads 1] [--out FILE]

The clips are VIDEO's first four windows. The peers are calibrated on those same clips, and compiled for their one
shape. Contenders take turns, so that a busy machine slows them alike.
"""

import argparse
import copy
import dataclasses
import functools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tvlt_fast
import tvlt_kernels as ops
from tvlt_fast.batch import ClipSettings
from tvlt_fast.models.int8 import has_fast_bf16
from tvlt_fast.models.merging import find_repeats

from ..recording import append_results
from . import peers

WINDOWS = 4
TVLT_WEIGHTS = {"tvlt-base": "facebook/vit-mae-base", "tvlt-tiny": "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"}
OTHERS = {"vit-base": "google/vit-base-patch16-224", "whisper-base": "openai/whisper-base"}
FLOAT32 = "float32"

Contender = Callable[[Any], Tensor]


@dataclasses.dataclass(frozen=True)
class Contest:
    examples: list[Any]
    ours: dict[str, Contender]  # with FLOAT32, which every answer is compared with
    plain: nn.Module  # what the peers convert
    peer_inputs: Callable[[Any], peers.Inputs]  # which is timed with them


def load_tvlt(name: str) -> tvlt_fast.Tvlt:
    torch.manual_seed(0)
    return tvlt_fast.Tvlt.from_pretrained(TVLT_WEIGHTS[name], decoder_depth=0)


def tvlt_contest(name: str, clips: list[Any]) -> Contest:
    """From a clip's frames and waveform to its embedding."""
    model = load_tvlt(name)

    def ours(**options: Any) -> Contender:
        predictor = tvlt_fast.Predictor(model, "embed", **options)
        return lambda clip: predictor(clip.frames, clip.waveform)

    def peer_inputs(clip: Any) -> peers.Inputs:
        return clip.frames / 127.5 - 1, ops.log_mel(clip.waveform[None])[0][None]

    contenders = {FLOAT32: ours(), "int8": ours(precision="int8"), "int8, merged at 6": ours(fast=True)}
    return Contest(clips, contenders, peers.PlainEncoder(model).eval(), peer_inputs)


class LastHiddenState(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Tensor) -> Tensor:
        return self.model(inputs).last_hidden_state


def accelerate_contest(name: str, clips: list[Any]) -> Contest:
    """From a Hugging Face encoder's input, one image or 30 s of padded sound, to all its states."""
    import librosa
    import transformers

    if name.startswith("whisper"):
        model = transformers.WhisperModel.from_pretrained(OTHERS[name]).encoder
        extract = functools.partial(transformers.WhisperFeatureExtractor(), sampling_rate=16_000, return_tensors="pt")
        sounds = [librosa.resample(clip.waveform.numpy(), orig_sr=ops.SAMPLE_RATE, target_sr=16_000) for clip in clips]
        examples = [extract(sound).input_features for sound in sounds]
    else:
        model = transformers.ViTModel.from_pretrained(OTHERS[name], add_pooling_layer=False)
        examples = [clip.frames[4:5] / 127.5 - 1 for clip in clips]
    plain = LastHiddenState(model).eval()
    accelerated = tvlt_fast.accelerate(copy.deepcopy(plain), precision="int8")
    with_bf16_stem = torch.autocast("cpu", torch.bfloat16, enabled=has_fast_bf16())(accelerated.forward)
    return Contest(examples, {FLOAT32: plain, "int8": with_bf16_stem}, plain, lambda example: (example,))


def peers_of(contest: Contest, stem: Path, threads: int) -> dict[str, Contender]:
    calibration = list(map(contest.peer_inputs, contest.examples))
    runners = peers.openvino_runners(contest.plain, calibration, stem, threads)
    runners |= peers.onnx_runtime_runners(contest.plain, calibration[0], stem, threads)
    return {name: lambda example, run=run: run(contest.peer_inputs(example)) for name, run in runners.items()}


def race(contenders: dict[str, Contender], example: Any, rounds: int) -> list[dict[str, Any]]:
    """Return each contender's median times, and the mean cosine of its vectors with float32's."""
    clocks: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    answers = {}
    for turn in range(rounds):
        for name, run in contenders.items():
            if name == FLOAT32 and turn and clocks[name][0][1] > 1:  # slow enough to be steady
                continue
            wall, processor = time.perf_counter(), time.process_time()
            answer = run(example)
            clocks[name].append((time.perf_counter() - wall, time.process_time() - processor))
            answers[name] = answer.clone()
    return [
        {
            "contender": name,
            "wall_ms": round(1e3 * statistics.median(wall for wall, _ in times), 1),
            "processor_ms": round(1e3 * statistics.median(processor for _, processor in times), 1),
            "cosine": round(float(F.cosine_similarity(answers[name], answers[FLOAT32], -1).mean()), 4),
        }
        for name, times in clocks.items()
    ]


def kept_share(frames: Tensor) -> float:
    repeats = find_repeats(frames[None], 6)[0]
    return round(len(repeats.unique()) / len(repeats), 2)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("video", type=Path, help="with sound, and at least 48 s long")
    parser.add_argument("--model", choices=[*TVLT_WEIGHTS, *OTHERS], action="append")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer-files", type=Path, default=Path(".benchmarks/peers"), help="where they are kept")
    parser.add_argument("--out", type=Path, help="a JSON Lines file to add the results to")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    args.peer_files.mkdir(parents=True, exist_ok=True)
    seconds = ClipSettings().window_seconds
    clips = [tvlt_fast.load_clip(args.video, 12 * window, 12 * window + seconds - 1e-3) for window in range(WINDOWS)]
    for name in args.model or [*TVLT_WEIGHTS, *OTHERS]:
        contest = (tvlt_contest if name in TVLT_WEIGHTS else accelerate_contest)(name, clips)
        contenders = contest.ours | peers_of(contest, args.peer_files / name, args.threads)
        for warming_up, run in contenders.items():
            if warming_up != FLOAT32:
                run(contest.examples[0])
        for window, example in enumerate(contest.examples):
            about = {"model": name, "threads": args.threads, "window": window}
            about |= {"patches_kept": kept_share(clips[window].frames)} if name in TVLT_WEIGHTS else {}
            append_results(args.out, [about | row for row in race(contenders, example, args.rounds)])


if __name__ == "__main__":
    main()
