from pathlib import Path
from typing import Any

import click

from .. import outputs
from ..inference.reconstruct import reconstruct
from .inference import check_picture_path
from .options import given, inference_options, recipe_options


@click.command("reconstruct")
@click.argument("weights")
@click.argument("file")
@click.option("--out", required=True, metavar="PNG")
@recipe_options("num_frames", "video_mask_ratio", "audio_mask_ratio")
@inference_options
def command(weights: str, file: str, out: str, **flags: Any) -> None:
    """Draw the middle of FILE three times, as frames and as a spectrogram: original, masked and reconstructed."""
    check_picture_path(out, "--out", [weights], [file])
    picture = reconstruct(weights, file, **given(flags))
    outputs.write_picture(Path(out), picture.permute(1, 2, 0).numpy())
