import json
import sys
from pathlib import Path
from typing import Any

import click

from .. import outputs
from ..inference.embed import POOLS, embed
from .inference import overrides_of, showing_progress, window_options, windows_option
from .options import check_suffix, inference_options
from .printing import printable, warn_skipped


@click.command("embed")
@click.argument("weights")
@click.argument("files", nargs=-1, required=True)
@click.option(
    "--out", metavar="FILE", help=".npz with files, embeddings, start and end, or .npy; by default prints JSON Lines"
)
@click.option(
    "--pool",
    type=click.Choice(POOLS),
    help="the state of [CLS] (the default), or the mean of all patches' tokens, of the video's or of the audio's",
)
@windows_option
@window_options
@inference_options
def command(weights: str, files: tuple[str, ...], out: str | None, **flags: Any) -> None:
    """The embedding of each of FILES: media files, folders or manifests. Exits with 1 if any is unreadable."""
    if out:
        check_suffix(out, (".npz", ".npy"))
        if flags["windows"] and out.endswith(".npy"):
            raise click.ClickException("a .npy file has no room for the windows' files and times; write a .npz")
        outputs.check_replaceable(Path(out), outputs.is_embeddings, [weights, *files])
    with showing_progress() as progress:
        results = embed(weights, files, progress=progress, **overrides_of(flags))
    warn_skipped(results.skipped)
    if not out:
        for row in results.rows:
            click.echo(json.dumps(row | {"embedding": row["embedding"].tolist()}))
    elif results.rows:
        if results.skipped and out.endswith(".npy"):  # its rows would no longer line up with the files
            out = str(Path(out).with_suffix(".readable.npz"))
            click.echo(printable(f"As some files were skipped, the rest go to {out}, with their names."), err=True)
        outputs.write_embeddings(Path(out), results.rows)
    sys.exit(1 if results.skipped else 0)
