from pathlib import Path
from typing import Any

import click
import PIL.Image

from .. import files
from ..train.infer import reconstruct
from .options import check_out, given, inference_options, recipe_options


@click.command("reconstruct")
@click.argument("weights")
@click.argument("file")
@click.option("--out", required=True, metavar="PNG")
@recipe_options("num_frames", "video_mask_ratio", "audio_mask_ratio")
@inference_options
def command(weights: str, file: str, out: str, **flags: Any) -> None:
    """Draw the middle of FILE three times, as frames and as a spectrogram: original, masked and reconstructed."""
    check_out(out, (".png",), [file])
    picture = reconstruct(weights, file, **given(flags))
    with files.reporting(Path(out)), files.atomically(Path(out)) as partial:
        PIL.Image.fromarray(picture.permute(1, 2, 0).numpy()).save(partial, "PNG")
