"""Train one recipe from one seed in bf16 and in fp8, and draw the two loss curves.

python -m bench.precision [--recipe pretrain-tiny] [--data demo] [--steps 200] [--out docs/fp8.png]
"""

import argparse
import tempfile
from pathlib import Path

from matplotlib.figure import Figure

from tvlt_fast.cli.doctor import versions
from tvlt_fast.ranks import pick_device
from tvlt_fast.train.logs import METRICS_FILE, read_rows
from tvlt_fast.train.loop import train
from tvlt_fast.train.recipes import Recipe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--recipe", default="pretrain-tiny")
    parser.add_argument("--data", default="demo")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--out", default="docs/fp8.png")
    args = parser.parse_args()

    figure = Figure((11, 3.2), layout="constrained")
    panels = dict(zip(("matching_loss", "audio_loss", "video_loss"), figure.subplots(1, 3), strict=True))
    for precision in ("bf16", "fp8"):
        with tempfile.TemporaryDirectory() as run:
            train(Recipe.load(args.recipe, steps=args.steps, precision=precision, log_every=1), args.data, run)
            rows = read_rows(Path(run, METRICS_FILE))
        for term, axes in panels.items():
            axes.plot([row["step"] for row in rows], [row.get(term) for row in rows], label=precision, linewidth=1)
            axes.set(title=term, xlabel="step")
            axes.legend()
    figure.suptitle(f"{args.recipe} on {args.data}; {versions(pick_device())['device']}")
    figure.savefig(args.out, dpi=80)


if __name__ == "__main__":
    main()
