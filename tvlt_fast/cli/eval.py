import json
import os
from typing import Any

import click

from ..train.evaluate import evaluate
from ..train.logs import json_safe
from .options import data_option, given, json_option, recipe_options
from .printing import print_table, warn_skipped


@click.command("eval")
@click.argument("run")
@data_option
@click.option("--split", type=click.Choice(["train", "val", "test", "all"]), help="by default test, else val, else all")
@json_option
@recipe_options("micro_batch", "precision", "device", "workers")
def command(run: str, data: str, split: str | None, as_json: bool, **flags: Any) -> None:
    """Score RUN, or one of its checkpoints, on the task that it was trained for."""
    scores = evaluate(run, data, split, **given(flags))
    if os.environ.get("RANK", "0") != "0":
        return
    warn_skipped(scores.skipped)
    results = scores.metrics | {"scored": scores.scored, "skipped": len(scores.skipped)}
    if as_json:
        click.echo(json.dumps(json_safe(results)))
    else:
        print_table(["metric", "value"], results.items())
