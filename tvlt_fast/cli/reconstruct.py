import itertools
from pathlib import Path
from typing import Any

import click

from .. import outputs
from ..data.source import open_inputs
from ..inference.infer import reconstruct
from .options import check_suffix, given, inference_options, recipe_options


@click.command("reconstruct")
@click.argument("weights")
@click.argument("file")
@click.option("--out", required=True, metavar="PNG")
@recipe_options("num_frames", "video_mask_ratio", "audio_mask_ratio")
@inference_options
def command(weights: str, file: str, out: str, **flags: Any) -> None:
    """Draw the middle of FILE three times, as frames and as a spectrogram: original, masked and reconstructed."""
    check_suffix(out, (".png",))
    (rows,) = open_inputs(file)
    pictures = (rows.segment(row).video for row in range(len(rows)))
    outputs.check_replaceable(Path(out), outputs.is_picture, itertools.chain([weights, file], pictures))
    outputs.write_picture(Path(out), reconstruct(weights, file, **given(flags)).permute(1, 2, 0).numpy())
