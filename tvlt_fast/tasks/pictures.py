"""A picture of one clip's reconstruction: the original, what the model saw, and what it made of that."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tvlt_kernels import gather_patches

from ..models.patches import Patches
from ..models.tvlt import MaskedInputs

GAP = 4


def draw_reconstruction(masked: MaskedInputs, predictions: list[Tensor]) -> Tensor:
    """uint8 [3, height, width]: three rows of frames, then three spectrograms with time running to the right."""
    rows = []
    if "video" in masked.modalities:
        video, shown = masked.modalities["video"]
        for version in _versions(video, shown, predictions[-1]):
            frames = version.unflatten(1, (-1, video.source.shape[3]))
            rows.append(F.pad(frames, (0, GAP), value=1).transpose(1, 2).flatten(2)[..., :-GAP])
    if "audio" in masked.modalities:
        audio, shown = masked.modalities["audio"]
        for mel in _versions(audio, shown, predictions[0]) if len(audio.index) else ():
            width = rows[0].shape[2] if rows else mel.shape[1]
            rows.append(F.interpolate(mel.mT.flip(1)[None], (mel.shape[2], width))[0].expand(3, -1, -1))
    picture = torch.cat([F.pad(row, (0, 0, 0, GAP), value=1) for row in rows], 1)[:, :-GAP]
    return ((picture + 1) * 127.5).round().clamp(0, 255).byte()


def _versions(patches: Patches, shown: Tensor, guess: Tensor) -> list[Tensor]:
    """Each as [channels, frames * height, width] in [-1, 1]."""
    original = gather_patches(patches.source.cpu(), patches.index, patches.heights, patches.size, torch.float32)
    hidden = ~shown[patches.present]
    versions = original, original.masked_fill(hidden[:, None], 0), original.index_put((hidden,), guess.float().cpu())
    channels, _height, width = patches.source.shape[2:]
    patch_height, patch_width = patches.size
    grids = (version.view(-1, width // patch_width, channels, patch_height, patch_width) for version in versions)
    return [grid.permute(2, 0, 3, 1, 4).reshape(channels, -1, width) for grid in grids]
