"""Check, tune and time everything on this card. It saves after each job; repeat the command to carry on.

It writes bench/results/cards/CARD.json and the card's table in kernels/tvlt_kernels/tables/, ready to commit.
"""

import argparse
import math
import os
import shutil
import sys
import tempfile
from pathlib import Path

from torch._inductor.runtime.cache_dir_utils import cache_dir

from tvlt_fast.cli.doctor import versions
from tvlt_fast.ranks import pick_device
from tvlt_kernels import has_cuda_extension
from tvlt_kernels.backend import tables

from . import summary
from .plan import STAGES, jobs_of
from .record import FOLDER, Record
from .runner import Runner

NO_EXTENSION = (
    "The CUDA extension is not built, and building it later would drop these results. Run "
    "`pip install --no-build-isolation --no-deps -e .`, or set TVLT_BUILD_CUDA=0 to go without."
)


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.card", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(STAGES)}; by default all")
    parser.add_argument("--only", default="", metavar="TEXT", help="only the jobs whose names hold this")
    parser.add_argument("--again", action="store_true", help="repeat jobs that have already run on this code")
    parser.add_argument("--minutes", type=float, default=math.inf, help="stop by then, with all that finished saved")
    parser.add_argument("--copy-to", type=Path, metavar="FOLDER", help="keep a copy of both files and the log there")
    parser.add_argument("--tiny", action="store_true", help="rehearse on toy sizes, anywhere, in a temporary folder")
    parser.add_argument("--folder", type=Path, help="keep both files here instead")
    args = parser.parse_args(arguments)
    if unknown := set(args.stages) - set(STAGES):
        parser.error(f"there is no stage {unknown.pop()}")
    return args


def main(arguments: list[str] | None = None) -> None:
    args = parse(arguments)
    device = pick_device()
    if device.type != "cuda" and not args.tiny:
        sys.exit("This needs a GPU, and torch sees none. --tiny rehearses it on a CPU.")
    if not args.tiny and not has_cuda_extension() and os.environ.get("TVLT_BUILD_CUDA") != "0":
        sys.exit(NO_EXTENSION)
    folder = args.folder or (Path(tempfile.mkdtemp(prefix="card-")) if args.tiny else None)
    record = Record.open(device, versions(device), folder or FOLDER, folder / "tables" if folder else tables.FOLDER)
    log = Path(args.copy_to or tempfile.mkdtemp(prefix="card-"), "card.log")
    log.parent.mkdir(parents=True, exist_ok=True)

    def save() -> None:
        for path in record.save():
            if args.copy_to:
                shutil.copyfile(path, args.copy_to / f"{path.parent.name}-{path.name}")

    marks = (folder or Path(cache_dir())) / "filled" / record.digest
    runner = Runner(record, log, args.minutes, save, len(os.sched_getaffinity(0)), marks)
    for stage in STAGES:
        if stage in (args.stages or STAGES):
            jobs = [job for job in jobs_of(stage, device, args.tiny) if args.only in job.name]
            runner.run([job for job in jobs if args.again or runner.is_due(job)])

    print("\n".join(summary.for_terminal(record.content)))
    print(f"\nResults: {record.path}\nLog: {log}")
    if args.copy_to:
        print(f"To carry on elsewhere, put cards-* there as {record.path}, and tables-* as {record.table_path}")
    if runner.unfinished:
        print(f"Out of time before {', '.join(runner.unfinished)}. Repeat the command to carry on.")
    if runner.failed:
        sys.exit(f"These jobs failed: {', '.join(runner.failed)}")


if __name__ == "__main__":
    main()
