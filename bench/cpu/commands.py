"""Time `tvlt-fast embed` from start to finish: Python's start, loading the weights, decoding and the model.

    python -m bench.cpu.commands LABEL=PATH... [--model tvlt-base] [--flags=--fast] [--out FILE]

Each PATH is a video or a folder of them. Processor time includes the decoding workers.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from ..recording import append_results
from .models import TVLT_WEIGHTS, load_tvlt


def processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def time_embed(weights: Path, source: str, flags: str, threads: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "vectors.npz")
        command = [sys.executable, "-m", "tvlt_fast", "embed", weights, source, "--windows", "--out", out]
        environment = os.environ | {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)}
        wall, processor = time.perf_counter(), processor_seconds()
        subprocess.run([*command, "--device", "cpu", *flags.split()], env=environment, check=True)
        times = {"wall_s": time.perf_counter() - wall, "processor_s": processor_seconds() - processor}
        with np.load(out) as vectors:
            return {"windows": len(vectors["start"])} | {name: round(value, 1) for name, value in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("inputs", nargs="+", metavar="LABEL=PATH")
    parser.add_argument("--model", choices=TVLT_WEIGHTS, action="append")
    parser.add_argument("--flags", action="append", help="for each run; by default none, and then --fast")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--out", type=Path, help="a JSON Lines file to add the results to")
    args = parser.parse_args()
    for name in args.model or TVLT_WEIGHTS:
        with tempfile.TemporaryDirectory() as folder:
            weights = Path(folder, name)
            load_tvlt(name).save_pretrained(weights)
            for label, source in (each.split("=", 1) for each in args.inputs):
                for flags in args.flags or ["", "--fast"]:
                    about = {"model": name, "threads": args.threads, "input": label, "flags": flags}
                    append_results(args.out, [about | time_embed(weights, source, flags, args.threads)])


if __name__ == "__main__":
    main()
