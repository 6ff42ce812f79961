import sys
from typing import Any

import click

from ..inference.library.query import DEFAULT_RERANK, MODALITIES
from ..inference.search import search
from .inference import overrides_of, overwrite_option, showing_progress, window_options
from .options import inference_options, json_option
from .printing import print_results


@click.command("search")
@click.argument("run")
@click.option("--query", required=True, help="a file with sound, or a text; with an index, a picture or a clip too")
@click.option("--data", required=True, metavar="SOURCE", help="an index, or videos, which are then all decoded")
@click.option("--top", type=click.IntRange(1), default=10, show_default=True, help="how many moments to list")
@click.option("--per-file", type=click.IntRange(1), help="list at most so many moments of one file")
@click.option(
    "--rerank",
    type=click.IntRange(0),
    metavar="K",
    help=f"score an index's best K with the joint model, if any; 0 opens no video  [default: {DEFAULT_RERANK}]",
)
@click.option(
    "--by", type=click.Choice(MODALITIES), help="which part of the query to use; by default its sound, if any"
)
@click.option(
    "--find", type=click.Choice(MODALITIES), help="which part of the indexed files to match; by default video"
)
@click.option("--picture", metavar="PNG", help="draw the hits, as frames with their times and scores")
@overwrite_option
@window_options
@json_option
@inference_options
def command(run: str, query: str, data: str, top: int, as_json: bool, **flags: Any) -> None:
    """List the moments that match the query best, from an index or from every window of every video."""
    with showing_progress() as progress:
        results = search(run, query, data, top, progress=progress, **overrides_of(flags))
    print_results(results.rows, results.skipped, as_json)
    sys.exit(0 if results.rows else 1)
