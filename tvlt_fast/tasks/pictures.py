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
    for version in _versions(masked.video, masked.shown_video, predictions[-1]):
        frames = version.unflatten(1, (-1, version.shape[2]))
        rows.append(F.pad(frames, (0, GAP), value=1).transpose(1, 2).flatten(2)[..., :-GAP])
    for audio, shown in masked.modalities[:-1]:
        for mel in _versions(audio, shown, predictions[0]) if len(audio.index) else ():
            rows.append(F.interpolate(mel.mT.flip(1)[None], (mel.shape[2], rows[0].shape[2]))[0].expand(3, -1, -1))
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
