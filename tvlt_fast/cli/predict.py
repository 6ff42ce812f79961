import sys
from pathlib import Path
from typing import Any

import click

from .. import outputs
from ..data.sources.source import open_inputs
from ..inference.predict import TOP_CLASSES, predict
from .inference import check_picture_path, overrides_of, showing_progress, window_options, windows_option
from .options import inference_options, json_option
from .printing import print_results


@click.command("predict")
@click.argument("run")
@click.argument("files", nargs=-1, required=True)
@click.option("--audio", metavar="FILE", help="the sound to use with every file, such as a spoken question")
@click.option("--text", help="the text or question to use with every file, for a model that reads")
@click.option("--choice", "choices", multiple=True, help="a candidate answer, for multiple choice; repeat it")
@click.option("--top", type=click.IntRange(1), default=TOP_CLASSES, show_default=True, help="how many classes to list")
@windows_option
@window_options
@click.option("--timeline", metavar="PNG", help="also draw the windows' answers over time; implies --windows")
@json_option
@inference_options
def command(
    run: str, files: tuple[str, ...], top: int, windows: bool, timeline: str | None, as_json: bool, **flags: Any
) -> None:
    """RUN's answer for each of FILES: videos, images, folders or manifests. Exits with 1 if any is unreadable."""
    if timeline:
        check_picture_path(timeline, "--timeline", [run], files)
        from ..inference import pictures  # matplotlib is slow to import

        sources = {source for manifest in open_inputs(files) for source in manifest.sources.unique()}
        pictures.check_timeline_holds(len(sources))
    listed = sys.maxsize if timeline else top  # the picture needs every class
    with showing_progress() as progress:
        results = predict(
            run, files, windows=windows or bool(timeline), top=listed, progress=progress, **overrides_of(flags)
        )
    rows = [row | {"top": row["top"][:top]} if "top" in row else row for row in results.rows]
    print_results(rows, results.skipped, as_json)
    if timeline and results.rows:
        outputs.write_figure(Path(timeline), pictures.draw_timeline(results.rows))
    sys.exit(1 if results.skipped else 0)
