import json
import sys
from pathlib import Path
from typing import Any

import click
import numpy as np

from .. import files as writing
from ..train.infer import embed
from .options import check_out, given, inference_options
from .printing import warn_skipped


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
        check_out(out, (".npz", ".npy"), files)
    results = embed(weights, files, **given(flags))
    warn_skipped(results.skipped)
    if not out:
        for row in results.rows:
            click.echo(json.dumps(row | {"embedding": row["embedding"].tolist()}))
    elif results.rows:
        vectors = np.stack([row["embedding"] for row in results.rows])
        if results.skipped and out.endswith(".npy"):  # its rows would no longer line up with the files
            out = str(Path(out).with_suffix(".readable.npz"))
            click.echo(f"As some files were skipped, the rest go to {out}, with their names.", err=True)
        with writing.reporting(Path(out)), writing.atomically(Path(out)) as partial, partial.open("wb") as file:
            if out.endswith(".npy"):
                np.save(file, vectors)
            else:
                np.savez(file, files=[row["file"] for row in results.rows], embeddings=vectors)
    sys.exit(1 if results.skipped else 0)
