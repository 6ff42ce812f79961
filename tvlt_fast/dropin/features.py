"""What Hugging Face's TvltFeatureExtractor returns, computed on the waveforms' device."""

import torch
import torch.nn.functional as F
from torch import Tensor

import tvlt_kernels as ops
from tvlt_kernels import Lengths

from ..models.patches import count_audio_patches


def hugging_face_audio_features(
    waveforms: Tensor,
    lengths: Lengths | None = None,
    spectrogram_length: int = 2048,
    patch_size: tuple[int, int] = (16, 16),
) -> dict[str, Tensor]:
    """Compute `audio_values` and `audio_mask` from padded mono waveforms [clips, samples] at 44.1 kHz."""
    mel, frames = ops.log_mel(waveforms, lengths, style="hugging-face")
    frames = frames.clamp(max=spectrogram_length)
    longest = max(frames.tolist(), default=0)
    patches = count_audio_patches(frames, patch_size)
    mask = torch.arange(max(patches.tolist(), default=0)) < patches[:, None]
    values = F.pad(mel[:, None, :longest], (0, 0, 0, -longest % patch_size[0]))
    return {"audio_values": values, "audio_mask": ops.to_device(mask.float(), mel.device)}
