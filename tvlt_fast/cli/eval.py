import json
import os
import zlib
from pathlib import Path
from typing import Any

import click

from .. import files, outputs
from ..inference.evaluate import Scores, evaluate
from .inference import check_picture_path
from .options import data_option, given, inference_options, json_option
from .printing import print_results, print_table, warn_skipped


@click.command("eval")
@click.argument("run")
@data_option
@click.option(
    "--split",
    type=click.Choice(["train", "val", "test", "all"]),
    help="by default test, else val or the rows that the run held out, else all",
)
@click.option("--submission", metavar="FILE", help="where vqa's answers go; by default a new file in RUN")
@click.option("--confusion", metavar="PNG", help="draw a classifier's confusion matrix")
@json_option
@inference_options
def command(
    run: str, data: str, split: str | None, submission: str | None, confusion: str | None, as_json: bool, **flags: Any
) -> None:
    """Score RUN, or one of its checkpoints, on the task that it was trained for."""
    if submission:
        outputs.check_replaceable(Path(submission), outputs.is_submission, [run, data])
    if confusion:
        check_picture_path(confusion, "--confusion", [run], [data])
    scores = evaluate(run, data, split, **given(flags))
    if os.environ.get("RANK", "0") != "0":
        return
    warn_skipped(scores.skipped)
    results: dict[str, Any] = scores.metrics | {"scored": scores.scored, "skipped": len(scores.skipped)}
    results |= {"split": scores.split, "training_rows": scores.training_rows}
    try:
        if scores.submission:
            results["submission"] = _write_submission(scores, run, submission)
        elif submission:
            raise click.ClickException(
                "there is no submission to write: that needs a vqa run, and a question_id column"
            )
        if confusion:
            from ..inference.pictures import draw_confusion  # matplotlib is slow to import

            outputs.write_figure(Path(confusion), draw_confusion(scores))
    finally:
        _print(results, scores.per_class, as_json)


def _write_submission(scores: Scores, run: str, name: str | None) -> str:
    text = json.dumps(scores.submission)
    folder = Path(run) if Path(run).is_dir() else Path()
    path = Path(name or folder / f"submission-{zlib.crc32(text.encode()):08x}.json")
    outputs.write_submission(path, scores.submission)
    return str(path)


def _print(results: dict[str, Any], per_class: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        classes = {"per_class": [files.json_safe(row) for row in per_class]} if per_class else {}
        click.echo(json.dumps(files.json_safe(results) | classes))
        return
    print_table(["metric", "value"], ((name, "unknown" if value is None else value) for name, value in results.items()))
    if per_class:
        click.echo()
        print_results(per_class, skipped=[], as_json=False)
