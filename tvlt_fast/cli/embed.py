import sys
from typing import Any

import click

from ..inference.embed import POOLS, embed
from ..inference.result_files import to_json
from ..inference.results import Record
from .inference import overrides_of, overwrite_option, showing_progress, window_options, windows_option
from .options import inference_options
from .printing import print_now, warn_skipped


@click.command("embed")
@click.argument("weights")
@click.argument("files", nargs=-1, required=True)
@click.option("--out", metavar="FILE", help="a .npz, .npy or .jsonl file, which resumes; by default prints JSON Lines")
@click.option(
    "--pool",
    type=click.Choice(POOLS),
    help="the state of [CLS], or the mean of all tokens, the video's or the audio's; by default the model's own way",
)
@windows_option
@window_options
@overwrite_option
@inference_options
def command(weights: str, files: tuple[str, ...], **flags: Any) -> None:
    """The embedding of each of FILES: media files, folders or manifests. Exits with 1 if any is unreadable."""
    with showing_progress() as progress:
        results = embed(weights, files, report=_print_lines, progress=progress, **overrides_of(flags))
    warn_skipped(results.skipped)
    sys.exit(1 if results.skipped else 0)


def _print_lines(rows: list[Record]) -> None:
    if rows:
        print_now("".join(to_json(row) + "\n" for row in rows))
