"""Score trained classifiers in float32, in int8, and in int8 with merged patches.

python -m bench.cpu.accuracy RUN=TABLE... [--split test] [--out FILE]
"""

import argparse
from pathlib import Path

import tvlt_fast

from ..recording import append_results

MODES = {"float32": {}, "int8": {"precision": "int8"}, "fast": {"fast": True}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", metavar="RUN=TABLE", help="each run, and the data that it was trained on")
    parser.add_argument("--split", help="by default, the one that `eval` takes")
    parser.add_argument("--out", type=Path, help="a JSON Lines file to add the results to")
    args = parser.parse_args()
    for run, table in (each.split("=", 1) for each in args.runs):
        model = tvlt_fast.Tvlt.from_pretrained(run)
        row = {"run": Path(run).name, "data": Path(table).name, "trained_merging_at": model.config.merge_threshold}
        for mode, options in MODES.items():
            if mode != "fast" or model.modality != "audio":  # which has no patches to merge
                scores = tvlt_fast.evaluate(run, table, args.split, device="cpu", workers=0, **options)
                row |= {"split": scores.split, "rows": scores.scored, mode: round(scores.metrics["top1"], 4)}
        append_results(args.out, [row])


if __name__ == "__main__":
    main()
