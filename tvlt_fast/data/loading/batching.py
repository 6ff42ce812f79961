"""Puts decoded clips together as a batch."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from ...batch import Batch, ClipSettings
from ...errors import DataError
from .row_decoder import Decoded
from .workers import SMALL_SHM


def stack_clips(
    clips: list[Decoded],
    partners: list[int | None],
    settings: ClipSettings,
    skipped: list[tuple[str, str]],
    headers_only: bool = False,
) -> Batch:
    """Make a batch. `partners` has the place of each clip's partner; any further `clips` only lend frames."""
    own = clips[: len(partners)]
    infos = []
    for clip, place in zip(own, partners, strict=True):
        if place is None or clips[place].info.origin[0] == clip.info.origin[0]:
            infos.append(clip.info)
        else:
            infos.append(dataclasses.replace(clip.info, partner=place, partner_seed=clips[place].info.seed))

    frame_counts = [len(clip.frames) for clip in clips]
    if headers_only:
        return Batch(infos, torch.empty(0), frame_counts, torch.empty(0), skipped, settings.num_frames)
    pictures = [clip.frames for clip in clips if isinstance(clip.frames, np.ndarray)]
    shape = len(pictures), max(frame_counts, default=1), 3, settings.frame_height, settings.frame_width
    video = _zeros(shape, torch.uint8)
    for place, frames in enumerate(pictures):
        video.numpy()[place, : len(frames)] = frames
    waveforms = _zeros((len(own), max((info.samples for info in infos), default=0)), torch.float32)
    for place, clip in enumerate(own):
        if clip.waveform is not None:
            waveforms.numpy()[place, : len(clip.waveform)] = clip.waveform
    return Batch(infos, video, frame_counts, waveforms, skipped, settings.num_frames)


def _zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """In a worker, made in shared memory from the start, which saves a copy on the way to the trainer."""
    size = int(np.prod(shape)) * dtype.itemsize
    if torch.utils.data.get_worker_info() is None or size == 0:
        return torch.zeros(shape, dtype=dtype)
    try:
        storage = torch.UntypedStorage._new_shared(size)  # new pages are zero
    except RuntimeError as error:
        if "No space left" not in str(error):
            raise
        raise DataError(SMALL_SHM) from error
    return torch.empty(0, dtype=dtype).set_(storage).view(shape)
