import json
import sys
from collections.abc import Iterator

import click

from ..data.loading.survey import Finding, survey
from ..data.sources.source import is_sound_only, open_source
from ..data.sources.tables import ROW
from .options import json_option, workers_option
from .printing import print_table, progress_bar

PROBLEMS = ("unusable", "cut_short", "partly_read", "bad_captions", "without_sound", "without_picture")


@click.command("check")
@click.argument("source")
@click.option("--quick", is_flag=True, help="decode only each row's first frame, or a sound's first second")
@workers_option
@json_option
def command(source: str, quick: bool, workers: int, as_json: bool) -> None:
    """List every missing or bad file of SOURCE with its reason, and sum up the rest. Exits with 1 if any is bad."""
    manifest = open_source(source)
    expects_pictures = not is_sound_only(manifest)
    problems = []
    totals = dict.fromkeys(("rows", "usable", *PROBLEMS, "images", "sounds"), 0)
    seconds = 0.0
    with progress_bar() as bar:
        for found in bar.track(survey(manifest, workers, not quick, captions=True), len(manifest), description=""):
            own = list(_problems(found, manifest.segment(found.row).video, expects_pictures))
            row = manifest.cell(found.row, ROW)
            problems += [{"row": row, "file": file, "problem": kind, "reason": reason} for kind, file, reason in own]
            for kind in {kind for kind, _, _ in own}:
                totals[kind] += 1
            totals["images"] += found.is_still
            totals["sounds"] += not found.has_picture
            seconds += found.end - found.start
    problems.sort(key=lambda problem: problem["row"])
    summary = totals | {"rows": len(manifest), "usable": len(manifest) - totals["unusable"], "hours": seconds / 3600}
    if as_json:
        click.echo(json.dumps(summary | {"problems": problems}))
    else:
        if problems:
            print_table(problems[0], (problem.values() for problem in problems))
            click.echo()
        print_table(summary, [summary.values()])
    sys.exit(1 if totals["unusable"] or totals["bad_captions"] else 0)


def _problems(found: Finding, video: str, expects_pictures: bool) -> Iterator[tuple[str, str, str]]:
    """Yield the kind, the file and the reason of each of a row's problems."""
    if found.error:
        yield "unusable", found.error.path, found.error.reason
        return
    if found.shortfall:
        yield "cut_short", video, found.shortfall
    for loss in found.losses:
        yield "partly_read", loss.path, loss.reason
    if found.caption_error:
        yield "bad_captions", found.caption_error.path, found.caption_error.reason
    if not found.has_sound:
        yield "without_sound", video, "it has no sound"
    if expects_pictures and not found.has_picture:
        yield "without_picture", video, "it has no video stream"
