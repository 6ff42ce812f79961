"""Magnifies what changes in a nearly still clip, such as the lips of a talking head.

A patch's token mostly says what the patch looks like, so a change of a few grey levels is lost in it, and training
on such clips stays at chance for a long time.
"""

import torch
from torch import Tensor

import tvlt_kernels as ops

ORDINARY_MOTION = 0.15  # the RMS difference of frames in [-1, 1] from their mean; clips that have it stay as they are


def magnify_motion(video: Tensor, frame_counts: Tensor, max_gain: float) -> Tensor:
    """Scale each frame's difference from its clip's mean frame towards `ORDINARY_MOTION`, by 1 to `max_gain`."""
    frames = video.to(torch.promote_types(video.dtype, torch.float32))
    if video.dtype == torch.uint8:
        frames = frames / 127.5 - 1
    counts = ops.to_device(frame_counts, video.device).view(-1, 1, 1, 1, 1)
    is_frame = torch.arange(video.shape[1], device=video.device).view(1, -1, 1, 1, 1) < counts
    counts = counts.clamp(min=1)
    mean_frame = frames.where(is_frame, 0).sum(1, keepdim=True) / counts
    motion = (frames - mean_frame).where(is_frame, 0)
    power = motion.square().mean((2, 3, 4), keepdim=True).sum(1, keepdim=True) / counts
    gain = ORDINARY_MOTION * power.clamp((ORDINARY_MOTION / max_gain) ** 2, ORDINARY_MOTION**2).rsqrt()
    return frames.addcmul(motion, gain - 1)
