import csv
import multiprocessing
from pathlib import Path

import torch

from tvlt_fast.benchmark.plain_tvlt import PlainTvlt
from tvlt_fast.models.tvlt import MaskedInputs, Planner

KEYS = Path(__file__).with_name("released_keys.tsv")
SMALL = {"width": 64, "depth": 2, "heads": 1, "decoder_width": 32, "decoder_depth": 2, "decoder_heads": 1}


def call_on_two_ranks(function, *arguments):
    """Call `function(rank, *arguments)` in two processes from the fork server, which has imported torch already."""
    from tests.train.support import PRELOADED  # the kernel tests run without the media libraries

    multiprocessing.set_forkserver_preload(PRELOADED)
    torch.multiprocessing.start_processes(function, arguments, nprocs=2, start_method="forkserver")


def as_released(tensors):
    """The yardstick's names are the released ones, but for the two reconstruction heads."""
    return {
        name.replace("mae_score_v", "mae_score_video.decoder").replace("mae_score_a", "mae_score_audio.decoder"): each
        for name, each in tensors.items()
    }


def random_yardstick(**sizes):
    plain = PlainTvlt(**SMALL | sizes)
    with torch.no_grad():  # norms and biases too, so that mixing two of them up shows
        for parameter in plain.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    return plain


def released_shapes(*checkpoints):
    with KEYS.open() as file:
        rows = [row for row in csv.reader(file, delimiter="\t") if row[0] in checkpoints]
    return {
        key.replace(".N.", f".{layer}."): tuple(map(int, shape.split("x")))
        for _, key, shape in rows
        for layer in range(8 if key.startswith("decoder") else 12)
    }


def random_clips(mel_lengths, frames=2):
    video = torch.randint(256, (len(mel_lengths), frames, 3, 224, 224), dtype=torch.uint8)
    return video, torch.rand(len(mel_lengths), max(mel_lengths), 128) * 2 - 1, mel_lengths


def reconstruct(model, *inputs):
    return model(plan=Planner(model.config, model.cls_token.device).reconstruction(MaskedInputs(*inputs)))
