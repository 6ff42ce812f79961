import sys
from typing import Any

import click

from ..inference.infer import predict
from .options import given, inference_options, json_option
from .printing import print_results


@click.command("predict")
@click.argument("run")
@click.argument("files", nargs=-1, required=True)
@click.option("--audio", metavar="FILE", help="the sound to use with every file, such as a spoken question")
@click.option("--text", help="the text or question to use with every file, for a model that reads")
@click.option("--choice", "choices", multiple=True, help="a candidate answer, for multiple choice; repeat it")
@json_option
@inference_options
def command(run: str, files: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """RUN's answer for each of FILES: videos, images, folders or manifests. Exits with 1 if any is unreadable."""
    results = predict(run, files, **given(flags))
    print_results(results.rows, results.skipped, as_json)
    sys.exit(1 if results.skipped else 0)
