"""Time `classify`'s steps from ViT-tiny with and without merged patches, at its default frames, decoding included.

python -m bench.cpu.fine_tuning LABEL=TABLE... [--patch-dropout 0] [--out FILE]
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import tvlt_fast

from ..learning.experiments import HERE, VIT_TINY
from ..recording import append_results

BATCH = 4
STEPS = 6
ROUNDS = 2


def step_seconds(table: str, **fields: Any) -> list[float]:
    """Return the processor time of each step but the first, which warms up, and the last, which validates."""
    ends = {}
    fields |= {"init": VIT_TINY, "batch": BATCH, "steps": STEPS + 2, "log_every": 1, "validation_rows": 1} | HERE

    def note(row: dict[str, Any]) -> None:
        ends[row["step"]] = time.process_time()

    with tempfile.TemporaryDirectory() as folder:
        tvlt_fast.train("classify", table, Path(folder, "run"), save_every=10**6, report=note, **fields)
    return [ends[step + 1] - ends[step] for step in range(1, STEPS + 1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="+", metavar="LABEL=TABLE", help="of real videos with labels")
    parser.add_argument("--patch-dropout", type=float, default=0.5)
    parser.add_argument("--out", type=Path, help="a JSON Lines file to add the results to")
    args = parser.parse_args()
    torch.set_num_threads(1)
    for label, table in (each.split("=", 1) for each in args.tables):
        plain = []
        merged = []
        for seed in range(ROUNDS):
            plain += step_seconds(table, seed=seed, patch_dropout=args.patch_dropout)
            merged += step_seconds(table, seed=seed, patch_dropout=args.patch_dropout, merge_threshold=6)
        times = {"plain_ms_a_clip": plain, "merged_ms_a_clip": merged}
        row = {name: round(1e3 * statistics.fmean(seconds) / BATCH) for name, seconds in times.items()}
        append_results(args.out, [{"input": label, "patch_dropout": args.patch_dropout} | row])


if __name__ == "__main__":
    main()
