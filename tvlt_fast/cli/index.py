import json
import sys
from typing import Any

import click

from .. import torchrun
from ..inference.library.build import index
from .inference import overrides_of, showing_progress, window_options
from .options import data_option, inference_options, json_option
from .printing import print_table, warn_skipped


@click.command("index")
@click.argument("run")
@data_option
@click.option("--out", required=True, metavar="INDEX", help="a folder; repeat the command to resume or to update it")
@click.option("--drop-missing", is_flag=True, help="also drop files whose whole folder is missing or empty")
@window_options
@json_option
@inference_options
def command(run: str, data: str, out: str, as_json: bool, **flags: Any) -> None:
    """Store the vectors of every window of a collection, for `search`. Exits with 1 if any file is unreadable."""
    with showing_progress() as progress:
        done = index(run, data, out, progress=progress, **overrides_of(flags))
    if not torchrun.is_main():
        return
    warn_skipped(done.skipped)
    counts = vars(done) | {"skipped": len(done.skipped)}
    if as_json:
        click.echo(json.dumps(counts))
    else:
        print_table(counts, [counts.values()])
    sys.exit(1 if done.skipped else 0)
