"""The jobs of each stage, most telling first. A job is a command whose last line of output is JSON."""

import dataclasses
import importlib.util
import os
import shutil
import sys

import torch

from tvlt_fast.benchmark.yardstick import ATTENTION
from tvlt_kernels.backend.op import OPS

from ..baselines import has_hugging_face_tvlt, published_batches

STAGES = ("compile", "check", "race", "profile", "peers", "targets", "more")
TOY_STEP = ["--tiny", "--batch=2", "--frames=1", "--mel-frames=64"]
CHECKS_AT_ONCE = 6

# For each benchmark file: the cases behind its targets, and the cases that a rehearsal runs.
TARGET_CASES = {
    "attention": (r"backward-(32|64) ", r"backward-1 x 512.*-(tvlt-fast|eager)\]"),
    "mlp": (r"backward-665", r"backward.*520"),
    "log_mel": (r"\[(1|32)-524287", r"\[1-524287"),
    "patch_embedding": (r"backward.*32-8-49", r"backward.*1-8-49-(tvlt-fast|compiled embed)"),
    "add_layer_norm": (r"665.*tvlt-fast\]", r"520.*tvlt-fast\]"),
    "unmask": (r"66560-tvlt-fast\]", r"2080-tvlt-fast\]"),
    "masked_mse": (r"37632-tvlt-fast\]", r"1176-tvlt-fast\]"),
    "inference": (r"test_one_clip.*10-4", r"test_one_clip.*toy"),
    "accelerate": (r"test_step\[full", r"test_step\[toy.*eager"),
}


@dataclasses.dataclass(frozen=True)
class Job:
    name: str
    command: list[str]
    at_once: int = 1  # how many of its kind may run together; one that is timed runs alone
    is_kept: bool = True  # or else it only fills caches, and runs once on each machine
    serves: str | None = None  # the job that those caches are for, after which it is not needed
    skipped: str | None = None  # why it cannot run here
    environment: dict[str, str] = dataclasses.field(default_factory=dict)
    minutes: float = 15  # after which it counts as hung


def _python(module: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", module, *map(str, arguments)]


def jobs_of(stage: str, device: torch.device, tiny: bool) -> list[Job]:
    toy = ["--tiny"] if tiny else []
    interpreted = {"TRITON_INTERPRET": "1"} if device.type != "cuda" else {}

    def work(*arguments: object) -> list[str]:
        return _python("bench.card.work", *toy, *arguments)

    def benchmarks(name: str, file: str, cases: str, skipped: str | None = None, minutes: float = 15) -> Job:
        return Job(name, work("benchmarks", f"bench/test_{file}.py", cases), skipped=skipped, minutes=minutes)

    no_tvlt = None if has_hugging_face_tvlt() else "it needs transformers 4.57"
    cores = len(os.sched_getaffinity(0))
    if stage == "compile":
        shares = max(cores // 2, 1)
        return [
            Job(f"compile kernels {share + 1} of {shares}", work("compile", share, shares), cores, is_kept=False)
            for share in range(shares)
        ]
    if stage == "peers":
        peers = {
            ("yardstick", name, ragged, 32): step
            for ragged, step in enumerate(("step full", "step ragged"))
            for name in ATTENTION
        }
        for model in ("authors",) if no_tvlt else ("authors", "hugging-face"):
            peers |= {(model, "cudnn", 0, batch): "step published" for batch in published_batches(32)}
        jobs = []
        for peer, step in peers.items():
            name = f"compile {' '.join(map(str, peer))}"
            jobs.append(Job(name, work("compile-peer", *peer, cores), cores, is_kept=False, serves=step))
        return jobs[:1] if tiny else jobs
    if stage == "check":
        # Each in a process of its own, as a back end that crashes takes the CUDA context with it.
        names = [(op.name, backend.name) for op in OPS.values() for backend in op.backends]
        checks = [
            Job(f"check {op}:{name}", work("check", op, name), CHECKS_AT_ONCE, environment=interpreted, minutes=5)
            for op, name in names
        ]
        sanitizer = ["compute-sanitizer", "--tool=memcheck", "--error-exitcode=1", "--log-file=/dev/stderr"]
        has_sanitizer = device.type == "cuda" and shutil.which(sanitizer[0])
        sanitize = Job(
            "sanitize",
            [*sanitizer, *work("run-kernels")] if has_sanitizer else work("run-kernels"),
            CHECKS_AT_ONCE,
            skipped=None if has_sanitizer or tiny else "compute-sanitizer is not on the PATH",
            environment=interpreted | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # or an overrun lands in the pool
            minutes=5,
        )
        return [sanitize, *checks]
    if stage == "race":
        # Attention's sweep is long, so each of its variants is saved on its own.
        variants = OPS["attention"].base_variants[: 1 if tiny else None]
        commands = {
            f"race attention {' '.join(map(str, variant[:3]))}": work("race", "attention", index)
            for index, variant in enumerate(variants)
        }
        commands |= {f"race {op}": work("race", op) for op in OPS if op != "attention"}
        return [Job(name, command, environment=interpreted) for name, command in commands.items()]
    if stage == "profile":
        return [Job(f"profile {name}", work("profile", ragged)) for ragged, name in enumerate(("full", "ragged"))]
    if stage == "targets":
        step = _python("bench.step", *TOY_STEP if tiny else [])
        no_media = None if importlib.util.find_spec("av") else "it needs PyAV"
        return [
            Job("step full", [*step, "--fast"]),
            Job("step ragged", [*step, "--ragged"]),
            *(
                benchmarks(f"time {file}", file, cases[tiny], no_tvlt if file == "accelerate" else None)
                for file, cases in TARGET_CASES.items()
            ),
            Job("train", _python("bench.train", *toy), skipped=no_media),
            Job("step published", [*step, "--no-baseline", "--published"]),
        ]
    families = "test_toy.Whisper" if tiny else "test_(family|small_batch).*eager"
    compiled_families = "test_toy.CLIP" if tiny else "test_family.*(original|tvlt-fast) compiled"
    return [
        benchmarks("time families", "accelerate", families),
        benchmarks("time siblings", "siblings", "vatt-tiny" if tiny else r"\[(vatt|merlot|reserve)-(?!tiny)"),
        benchmarks("time families compiled", "accelerate", compiled_families, minutes=60),
    ]
