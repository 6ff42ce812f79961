import torch

from tests.media.support import numbers_of
from tvlt_fast.batch import ClipSettings
from tvlt_fast.data.loading.loader import load_batches
from tvlt_fast.data.loading.sampling import share_out
from tvlt_fast.data.sources.source import open_source

SETTINGS = ClipSettings(num_frames=2, window_samples=44_100)
CPU = torch.device("cpu")


def batches(source, clips, size=4, *, settings=SETTINGS, **options):
    options = {"seed": 0, "training": True, "workers": 0, "device": CPU} | options
    return load_batches(open_source(source), share_out(range(clips), 0, 1, size), settings, **options)


def contents(batches):
    """All that a task can see of each clip, apart from where it sits in its batch."""
    return [
        (
            clip.row,
            clip.seed,
            clip.speech,
            numbers_of(batch.video[place]),
            None if clip.partner is None else numbers_of(batch.video[clip.partner]),
            batch.waveforms[place, : clip.samples].numpy().tobytes(),
        )
        for batch in batches
        for place, clip in enumerate(batch.clips)
    ]
