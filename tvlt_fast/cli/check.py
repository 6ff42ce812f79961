import json
import sys

import click

from ..data.source import open_source
from ..data.survey import survey
from ..data.tables import ROW
from .options import json_option, workers_option
from .printing import print_table, progress_bar


@click.command("check")
@click.argument("source")
@click.option("--quick", is_flag=True, help="decode only each row's first frame")
@workers_option
@json_option
def command(source: str, quick: bool, workers: int, as_json: bool) -> None:
    """List every missing or bad file of SOURCE with its reason, and sum up the rest. Exits with 1 if any is bad."""
    manifest, problems = open_source(source), []
    totals = dict.fromkeys(("rows", "usable", "unusable", "cut_short", "without_sound", "images"), 0)
    seconds = 0.0
    with progress_bar() as bar:
        for found in bar.track(survey(manifest, workers, not quick, captions=True), len(manifest), description=""):
            kinds = {"unusable": found.error and found.error.reason, "cut_short": found.shortfall}
            kinds["without_sound"] = None if found.error or found.has_sound else "it has no sound"
            file = found.error.path if found.error else manifest.segment(found.row).video
            for kind, reason in kinds.items():
                if reason:
                    problems.append(
                        {"row": manifest.cell(found.row, ROW), "file": file, "problem": kind, "reason": reason}
                    )
                    totals[kind] += 1
            totals["images"] += found.is_still
            seconds += found.end - found.start
    problems.sort(key=lambda each: each["row"])
    summary = totals | {"rows": len(manifest), "usable": len(manifest) - totals["unusable"], "hours": seconds / 3600}
    if as_json:
        click.echo(json.dumps(summary | {"problems": problems}))
    else:
        if problems:
            print_table(problems[0], (each.values() for each in problems))
            click.echo()
        print_table(summary, [summary.values()])
    sys.exit(1 if totals["unusable"] else 0)
