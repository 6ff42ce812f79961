"""Merges video patches that do not change into one token, which attention counts once for each of them.

Leaving such patches out is run-length tokenisation (arXiv:2411.05222). Counting them is the proportional attention
of token merging, and is what keeps the answers close to those on every patch.
"""

import dataclasses

import torch
from torch import Tensor, nn

from .patches import VIDEO_PATCH, Patches

LEVELS_PER_UNIT = 127.5  # float frames lie in [-1, 1]


def merge_threshold_of(model: nn.Module) -> float:
    """0 for a model that cannot merge."""
    return getattr(model.config, "merge_threshold", 0.0)


def find_repeats(video: Tensor, threshold: float) -> Tensor:
    """Return [clips, slots]: for each patch, the slot of the earlier patch that it repeats, or else its own.

    A patch repeats the last one kept at its place if they differ by at most `threshold` grey levels on average. It is
    not compared with the frame before, or a slow change would never be noticed.
    """
    lines, columns = VIDEO_PATCH
    by_patch = video.detach().unflatten(4, (-1, columns)).unflatten(3, (-1, lines)).permute(1, 0, 3, 5, 2, 4, 6)
    frames = by_patch.flatten(4).flatten(2, 3)  # [frames, clips, places, values]
    _frames, clips, places, values = frames.shape
    limit = threshold * values / (LEVELS_PER_UNIT if video.is_floating_point() else 1)

    own = torch.arange(places, device=video.device).expand(clips, places)
    kept = frames[0].float()
    repeats = [own]
    for number in range(1, len(frames)):
        frame = frames[number].float()
        is_same = (frame - kept).abs_().sum(2) <= limit
        kept = kept.where(is_same[..., None], frame)
        repeats.append(repeats[-1].where(is_same, own + number * places))
    return torch.cat(repeats, 1)


def merged(patches: Patches, threshold: float) -> Patches:
    """Of the chosen patches that repeat the same one, keep one, and note that it stands in for them all.

    Which one goes round with the place, so that the tokens are a fair sample of the frames. Were it always the first,
    their time embeddings would put a still clip wholly into its first frame.
    """
    frames = patches.source.shape[1]
    if not threshold or frames < 2:
        return patches
    repeats = patches.repeats
    if repeats is None:  # from a GPU to a plan on the host, this waits for it
        repeats = find_repeats(patches.source, threshold).to(patches.ids.device)
    repeats = repeats.flatten()[patches.ids.clamp(min=0)]
    present = patches.present
    slot_count = patches.ids.shape[1]

    def least(values: Tensor, among: Tensor) -> Tensor:
        """For each patch, the least value among the flagged patches that repeat the same one."""
        unset = torch.full_like(values, slot_count)
        return unset.scatter_reduce(1, repeats, values.where(among, unset), "amin").gather(1, repeats)

    slots = torch.arange(slot_count, device=repeats.device).expand_as(repeats)
    places = slots % (slot_count // frames)
    counts = torch.zeros_like(repeats).scatter_add(1, repeats, present.long()).gather(1, repeats)
    so_far = present.long().unflatten(1, (frames, -1)).cumsum(1).flatten(1)
    is_kept = present & (so_far - least(so_far, present) == places % counts.clamp(min=1))
    return dataclasses.replace(patches.where(is_kept), stand_ins=least(slots, is_kept).where(present, -1))


def count_merged(stand_ins: Tensor) -> Tensor:
    """Return float32 [rows, slots]: how many patches each slot stands in for."""
    is_present = (stand_ins >= 0).float()
    return torch.zeros_like(is_present).scatter_add(1, stand_ins.clamp(min=0), is_present)


def unmerged(patches: Patches) -> Patches:
    """Exempt the patches from merging, by saying that each repeats only itself."""
    slots = torch.arange(patches.ids.shape[1], device=patches.ids.device)
    return dataclasses.replace(patches, repeats=slots.expand(len(patches.source), -1))
