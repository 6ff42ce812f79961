import sys
from typing import Any

import click

from ..inference.search import search
from .inference import overrides_of, showing_progress, window_options
from .options import data_option, inference_options, json_option
from .printing import print_results


@click.command("search")
@click.argument("run")
@click.option("--query", required=True, metavar="AUDIO", help="a file with sound; for a model that reads, the text")
@data_option
@click.option("--top", type=click.IntRange(1), default=10, show_default=True, help="how many moments to list")
@click.option("--per-file", type=click.IntRange(1), help="list at most so many moments of one file")
@window_options
@json_option
@inference_options
def command(run: str, query: str, data: str, top: int, as_json: bool, **flags: Any) -> None:
    """List the moments whose frames match the query best, from every window of every clip."""
    with showing_progress() as progress:
        results = search(run, query, data, top, progress=progress, **overrides_of(flags))
    print_results(results.rows, results.skipped, as_json)
    sys.exit(0 if results.rows else 1)
