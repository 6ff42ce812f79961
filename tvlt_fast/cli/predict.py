import sys
from typing import Any

import click

from .. import outputs
from ..data.sources.source import open_inputs
from ..inference.predict import TOP_CLASSES, predict
from ..inference.result_files import input_files
from ..inference.results import Record
from .inference import overrides_of, overwrite_option, showing_progress, window_options, windows_option
from .options import inference_options, json_option
from .printing import RowPrinter, warn_skipped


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
@click.option("--explain", metavar="PNG", help="also draw what the answer for one file rests on, as heat")
@click.option("--explain-label", metavar="LABEL", help="the class to explain; by default the likeliest")
@click.option("--out", metavar="FILE", help="write the rows to a .jsonl file; repeat the command to resume")
@overwrite_option
@json_option
@inference_options
def command(
    run: str, files: tuple[str, ...], top: int, windows: bool, timeline: str | None, as_json: bool, **flags: Any
) -> None:
    """RUN's answer for each of FILES: videos, images, folders or manifests. Exits with 1 if any is unreadable."""
    if flags["out"] and (timeline or as_json):
        raise click.UsageError("--out takes all the rows, so it goes with neither --timeline nor --json")
    heat_picture, label = flags.pop("explain"), flags.pop("explain_label")
    if heat_picture:
        _explain(run, files, heat_picture, label, flags)
    elif label is not None:
        raise click.UsageError("--explain-label needs --explain")
    picture = timeline and outputs.check_output(timeline, (".png",), flags["overwrite"], input_files(run, files))
    if picture:
        from ..inference import pictures  # matplotlib is slow to import

        sources = {source for manifest in open_inputs(files) for source in manifest.sources.unique()}
        pictures.check_timeline_holds(len(sources))
    drawn: list[Record] = []

    def report(rows: list[Record]) -> None:
        printer.print([row | {"top": row["top"][:top]} if "top" in row else row for row in rows])
        if picture:
            drawn.extend(rows)

    options = {"windows": True, "top": sys.maxsize} if picture else {"windows": windows, "top": top}
    with RowPrinter(as_json) as printer, showing_progress() as progress:
        results = predict(run, files, report=report, progress=progress, **overrides_of(flags | options))
    warn_skipped(results.skipped)
    if picture and drawn:
        pictures.save_figure(pictures.draw_timeline(drawn), picture, flags["overwrite"])
    sys.exit(1 if results.skipped else 0)


def _explain(run: str, files: tuple[str, ...], out: str, label: str | None, flags: dict[str, Any]) -> None:
    if len(files) > 1:
        raise click.UsageError(f"--explain takes one file, not {len(files)}")
    from ..inference import explain, heat_map, pictures

    path = outputs.check_output(out, (".png",), flags["overwrite"], input_files(run, files))
    options = {name: value for name, value in flags.items() if name not in ("choices", "stride", "out", "overwrite")}
    explanation = explain.explain(run, files[0], label=label, **overrides_of(options))
    pictures.save_figure(heat_map.draw_explanation(explanation), path, flags["overwrite"])
