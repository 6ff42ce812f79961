import sys
from typing import Any

import click

from ..inference.infer import search
from .options import data_option, given, inference_options, json_option
from .printing import print_results


@click.command("search")
@click.argument("run")
@click.option("--query", required=True, metavar="AUDIO", help="a file with sound; for a model that reads, the text")
@data_option
@click.option("--top", type=click.IntRange(1), default=10, show_default=True, help="how many clips to list")
@json_option
@inference_options
def command(run: str, query: str, data: str, top: int, as_json: bool, **flags: Any) -> None:
    """List the clips whose frames match the query best."""
    results = search(run, query, data, top, **given(flags))
    print_results(results.rows, results.skipped, as_json)
    sys.exit(0 if results.rows else 1)
