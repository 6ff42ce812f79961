"""Time `tvlt-fast train pretrain` from shards of ragged clips on 4 cores, beside the same step on resident tensors.

The run is stopped half way by SIGTERM, and carried on by the same command. The last line printed is JSON.
"""

import argparse
import functools
import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from tvlt_fast.benchmark.workload import TINY, Workload, measure
from tvlt_fast.ranks import pick_device
from tvlt_kernels import HOP, SAMPLE_RATE

from . import media

CORES = 4
COMMAND = [sys.executable, "-m", "tvlt_fast"]


def write_shards(folder: Path, workload: Workload, flags: list[str]) -> Path:
    """Clips of 360p with the workload's lengths, each from a video of its own, so that all get a negative."""
    video = media.repeat(media.write_loop(folder / "loop.mp4", 360), folder / "video.mp4", 15)
    rows = ["video,start,end"]
    for number, mel_frames in enumerate(2 * workload.mel_lengths):
        (folder / f"{number}.mp4").write_bytes(video.read_bytes())
        rows.append(f"{number}.mp4,1,{1 + (mel_frames - 0.5) * HOP / SAMPLE_RATE}")
    (folder / "clips.csv").write_text("\n".join(rows))
    subprocess.run([*COMMAND, "prepare", folder / "clips.csv", "--out", folder / "shards", *flags], check=True)
    return folder / "shards"


def logged_rows(run: Path) -> list[dict]:
    """The whole lines so far; the run may be writing the last."""
    path = run / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def train_with_a_stop(command: list, run: Path, steps: int) -> tuple[int, list[dict]]:
    """The step that the run was stopped at, and its metrics."""
    with subprocess.Popen(command) as first:
        while first.poll() is None and not any(row["step"] >= steps // 2 for row in logged_rows(run)):
            time.sleep(0.05)
        first.terminate()
    stopped_at = max((int(path.name.removeprefix("step-")) for path in run.glob("checkpoints/step-*")), default=0)
    if not steps // 2 <= stopped_at < steps:
        raise RuntimeError(f"the run was to be stopped and saved half way, and ended with status {first.returncode}")
    subprocess.run(command, check=True)
    return stopped_at, logged_rows(run)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.train", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a toy model, to check the harness anywhere")
    args = parser.parse_args(arguments)
    device = pick_device()
    if device.type != "cuda" and not args.tiny:
        sys.exit("This benchmark needs a GPU, and torch sees none. --tiny checks the harness on a CPU.")
    workload = Workload(2, 1, 64, ragged=True, tiny=True) if args.tiny else Workload(ragged=True)
    resident = measure(functools.partial(workload.our_step, device), workload.batch)["samples_per_s"]
    gc.collect()
    torch.cuda.empty_cache()

    steps = 24
    log_every = 3
    fields = {"init": "none", "steps": steps, "batch": 8 * workload.batch, "micro_batch": workload.batch}
    fields |= {"log_every": log_every, "validation_share": 0, "precision": "bf16"} | (TINY if args.tiny else {})
    clip_flags = [f"--num-frames={workload.frames}"]
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in fields.items()]
    with tempfile.TemporaryDirectory() as name:
        shards = write_shards(Path(name), workload, clip_flags)
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
        run = Path(name, "run")
        command = [*COMMAND, "train", "pretrain", "--data", shards, "--out", run, *flags, *clip_flags]
        stopped_at, rows = train_with_a_stop(command, run, steps)

    # Each start pays for its workers and its first kernels, which a long run would not notice.
    steady = [row for row in rows if log_every < row["step"] <= stopped_at or row["step"] > stopped_at + log_every]
    clips_per_s = statistics.median(row["clips_per_s"] for row in steady)
    result = {
        "clips_per_s": clips_per_s,
        "resident_clips_per_s": resident,
        "share_of_resident": clips_per_s / resident,
        "data_wait_share": statistics.median(row["data_wait_share"] for row in steady),
        "cores": len(os.sched_getaffinity(0)),
        "stopped_at": stopped_at,
        "finished_at": rows[-1]["step"],
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
