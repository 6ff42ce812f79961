from typing import Any

import click
import PIL.Image

from .. import outputs
from ..inference.reconstruct import reconstruct
from ..inference.result_files import input_files
from .inference import overwrite_option
from .options import given, inference_options, recipe_options


@click.command("reconstruct")
@click.argument("weights")
@click.argument("file")
@click.option("--out", required=True, metavar="PNG")
@recipe_options("num_frames", "video_mask_ratio", "audio_mask_ratio")
@overwrite_option
@inference_options
def command(weights: str, file: str, out: str, overwrite: bool, **flags: Any) -> None:
    """Draw the middle of FILE three times, as frames and as a spectrogram: original, masked and reconstructed."""
    path = outputs.check_output(out, (".png",), overwrite, input_files(weights, file))
    picture = reconstruct(weights, file, **given(flags))
    with outputs.writing(path, overwrite) as png:
        PIL.Image.fromarray(picture.permute(1, 2, 0).numpy()).save(png, "PNG")
