"""A picture of one clip's reconstruction: the original, what the model saw, and what it made of that."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tvlt_kernels import gather_patches

from ..models.patches import Patches
from ..models.tvlt import Language, Tvlt

GAP = 4


@torch.no_grad()
def draw_reconstruction(
    model: Tvlt, audio: Language, video: Patches, shown_audio: Tensor | None, shown_video: Tensor
) -> Tensor:
    """uint8 [3, height, width]: three rows of frames, then three spectrograms with time running to the right."""
    *audio_guess, video_guess = model.reconstruct(audio, video, shown_audio, shown_video)
    frames = [each.unflatten(1, (-1, each.shape[2])) for each in _versions(video, shown_video, video_guess)]
    rows = [F.pad(each, (0, GAP), value=1).transpose(1, 2).flatten(2)[..., :-GAP] for each in frames]
    if isinstance(audio, Patches) and shown_audio is not None and len(audio.index):
        for mel in _versions(audio, shown_audio, audio_guess[0]):
            rows.append(F.interpolate(mel.mT.flip(1)[None], (mel.shape[2], rows[0].shape[2]))[0].expand(3, -1, -1))
    picture = torch.cat([F.pad(row, (0, 0, 0, GAP), value=1) for row in rows], 1)[:, :-GAP]
    return ((picture + 1) * 127.5).round().clamp(0, 255).byte()


def _versions(patches: Patches, shown: Tensor, guess: Tensor) -> list[Tensor]:
    """Each as [channels, frames * height, width] in [-1, 1]."""
    original = gather_patches(patches.source.cpu(), patches.index, patches.heights, patches.size, torch.float32)
    hidden = ~shown[patches.present]
    versions = original, original.masked_fill(hidden[:, None], 0), original.index_put((hidden,), guess.float().cpu())
    channels, width = patches.source.shape[2], patches.source.shape[4]
    grids = (each.view(-1, width // patches.size[1], channels, *patches.size) for each in versions)
    return [grid.permute(2, 0, 3, 1, 4).reshape(channels, -1, width) for grid in grids]
