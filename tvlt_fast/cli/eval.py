import json
import zlib
from pathlib import Path
from typing import Any

import click

from .. import files, outputs, torchrun
from ..inference.evaluate import Scores, evaluate
from ..inference.result_files import input_files
from .inference import overwrite_option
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
@click.option(
    "--rerank", type=click.IntRange(0), metavar="K", help="for retrieval: give the joint model only each query's best K"
)
@overwrite_option
@json_option
@inference_options
def command(
    run: str,
    data: str,
    split: str | None,
    submission: str | None,
    confusion: str | None,
    overwrite: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """Score RUN, or one of its checkpoints, on the task that it was trained for."""
    answers = outputs.check_output(submission, (), overwrite, input_files(run, data)) if submission else None
    picture = outputs.check_output(confusion, (".png",), overwrite, input_files(run, data)) if confusion else None
    scores = evaluate(run, data, split, **given(flags))
    if not torchrun.is_main():
        return
    warn_skipped(scores.skipped)
    results: dict[str, Any] = scores.metrics | {"scored": scores.scored, "skipped": len(scores.skipped)}
    results |= {"split": scores.split, "training_rows": scores.training_rows}
    try:
        if scores.submission:
            results["submission"] = _write_submission(scores, run, answers, overwrite)
        elif submission:
            raise click.ClickException(
                "there is no submission to write: that needs a vqa run, and a question_id column"
            )
        if picture:
            from ..inference.pictures import draw_confusion, save_figure  # matplotlib is slow to import

            save_figure(draw_confusion(scores), picture, overwrite)
    finally:
        _print(results, scores.per_class, as_json)


def _write_submission(scores: Scores, run: str, path: Path | None, overwrite: bool) -> str:
    text = json.dumps(scores.submission).encode()
    if path is None:
        folder = Path(run) if Path(run).is_dir() else Path()
        path = folder / f"submission-{zlib.crc32(text):08x}.json"
        if path.exists():  # it is named after these very answers
            return str(path)
    with outputs.writing(path, overwrite) as file:
        file.write(text)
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
