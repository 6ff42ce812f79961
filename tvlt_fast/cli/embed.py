import json
import sys
from pathlib import Path
from typing import Any

import click
import numpy as np

from .. import outputs
from ..inference.infer import embed
from .options import check_suffix, given, inference_options
from .printing import printable, warn_skipped


@click.command("embed")
@click.argument("weights")
@click.argument("files", nargs=-1, required=True)
@click.option(
    "--out", metavar="FILE", help=".npz with files and embeddings, or .npy; by default JSON Lines are printed"
)
@inference_options
def command(weights: str, files: tuple[str, ...], out: str | None, **flags: Any) -> None:
    """The embedding of each of FILES: videos, images, folders or manifests. Exits with 1 if any is unreadable."""
    if out:
        check_suffix(out, (".npz", ".npy"))
        outputs.check_replaceable(Path(out), outputs.is_embeddings, [weights, *files])
    results = embed(weights, files, **given(flags))
    warn_skipped(results.skipped)
    if not out:
        for row in results.rows:
            click.echo(json.dumps(row | {"embedding": row["embedding"].tolist()}))
    elif results.rows:
        vectors = np.stack([row["embedding"] for row in results.rows])
        if results.skipped and out.endswith(".npy"):  # its rows would no longer line up with the files
            out = str(Path(out).with_suffix(".readable.npz"))
            click.echo(printable(f"As some files were skipped, the rest go to {out}, with their names."), err=True)
        outputs.write_embeddings(Path(out), [row["file"] for row in results.rows], vectors)
    sys.exit(1 if results.skipped else 0)
