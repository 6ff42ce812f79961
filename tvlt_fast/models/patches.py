"""Patches of video and audio: which exist, which are chosen, and how they become packed tokens."""

import dataclasses
from typing import NamedTuple, Self, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tvlt_kernels as ops
from tvlt_kernels import FLOATS, Lengths, check_tensor, check_values

from ..errors import SettingError
from .layers import learned

FRAME_SIZE = 224  # that the position embeddings are stored for; they are interpolated for other sizes
VIDEO_PATCH = (16, 16)
FRAME_GRID = (FRAME_SIZE // VIDEO_PATCH[0], FRAME_SIZE // VIDEO_PATCH[1])
FRAME_PATCHES = FRAME_GRID[0] * FRAME_GRID[1]

Count = TypeVar("Count", int, Tensor)


class PatchPlan(NamedTuple):
    """The arguments of `ops.patch_embedding` that are not weights."""

    source: Tensor
    ids: Tensor  # of the patches that become tokens
    slots: int  # the patches that a clip of `source` has room for
    heights: Tensor | None


@dataclasses.dataclass(frozen=True)
class Patches:
    """A choice of patches. Only `source` is on the device, unless they are `static`: see tvlt/plan.py."""

    source: Tensor  # [clips, frames, channels, height, width]
    size: tuple[int, int]
    heights: Tensor | None  # each clip's lines of data
    ids: Tensor  # [rows, slots]: the patch of `source` in each slot, or -1
    repeats: Tensor | None = None  # `find_repeats` of `source`, if it is known already; see merging.py
    stand_ins: Tensor | None = None  # once merged, [rows, slots]: the slot whose token serves each slot, or -1

    @classmethod
    def of_video(cls, video: Tensor, frame_counts: Lengths | None = None, static: bool = False) -> Self:
        check_tensor("video", video, ("clips", "frames", 3, "height", "width"), (torch.uint8, *FLOATS))
        check_frame_size(video.shape[3], video.shape[4])
        if video.is_floating_point() and video.numel() and not video.is_meta:
            # Catches 0 to 255 as floats, while allowing for the overshoot of a resize.
            in_range = torch.linalg.vector_norm(video.detach(), torch.inf) <= 4
            check_values(in_range, "video must lie in [-1, 1] if it is not uint8")
        per_frame = count_frame_patches(video)
        counts = _checked_lengths("frame_counts", frame_counts, video, static) * per_frame
        return cls(video, VIDEO_PATCH, None, leading_slots(counts, video.shape[1] * per_frame))

    @classmethod
    def of_mel(cls, mel: Tensor, mel_lengths: Lengths | None, size: tuple[int, int], static: bool = False) -> Self:
        check_tensor("mel", mel, ("clips", "frames", ops.BANDS))
        lengths = _checked_lengths("mel_lengths", mel_lengths, mel, static)
        if not static:
            mel = mel[:, : max([1, *lengths.tolist()])]
        ids = leading_slots(count_audio_patches(lengths, size), count_audio_patches(mel.shape[1], size))
        return cls(mel[:, None, None], size, lengths, ids)

    @property
    def present(self) -> Tensor:
        return self.ids >= 0

    @property
    def index(self) -> Tensor:
        return self.ids.masked_select(self.present)

    @property
    def counts(self) -> Tensor:
        return self.present.sum(1)

    def of_clips(self, clips: Tensor) -> Self:
        """These clips, in this order and with repeats, at no cost on the device."""
        return dataclasses.replace(self, ids=self.ids[clips])

    def where(self, keep: Tensor) -> Self:
        check_tensor("a mask", keep, self.ids.shape, (torch.bool,), self.ids.device)
        return dataclasses.replace(self, ids=self.ids.where(keep, -1))

    def plan(self) -> PatchPlan:
        return PatchPlan(self.source, self.index, self.ids.shape[1], self.heights)


def _checked_lengths(name: str, lengths: Lengths | None, padded: Tensor, static: bool) -> Tensor:
    """Along the second axis of `padded`: on its device if `static`, and else on the host."""
    clips, longest = padded.shape[:2]
    if lengths is None:
        return torch.full((clips,), longest, dtype=torch.int64, device=padded.device if static else "cpu")
    if not static:
        return ops.host_lengths(name, lengths, clips, 0, longest)
    if not isinstance(lengths, Tensor):
        lengths = torch.tensor(lengths)
    check_tensor(name, lengths, (clips,), (torch.int32, torch.int64))
    check_values((lengths >= 0) & (lengths <= longest), f"{name} must lie within the tensor's bounds")
    return ops.to_device(lengths.long(), padded.device)


def check_frame_size(height: int, width: int) -> None:
    if height % VIDEO_PATCH[0] or width % VIDEO_PATCH[1] or not height or not width:
        raise SettingError(f"a frame's height and width must be multiples of 16, not {height} x {width}")


def step_grid(source: Tensor, size: tuple[int, int]) -> tuple[int, int]:
    """Return the rows and columns of patches in one time step: a frame, or one row of a one-channel Mel."""
    _clips, _frames, channels, height, width = source.shape
    return 1 if channels == 1 else height // size[0], width // size[1]


def count_frame_patches(video: Tensor) -> int:
    rows, columns = step_grid(video, VIDEO_PATCH)
    return rows * columns


def resize_positions(table: Tensor, grid: tuple[int, int], new_grid: tuple[int, int]) -> Tensor:
    """Interpolate position embeddings, [rows * columns, width], to another grid."""
    if new_grid == grid:
        return table
    return F.interpolate(table.T.unflatten(1, grid)[None], new_grid, mode="bicubic")[0].flatten(1).T


def count_audio_patches(mel_lengths: Count, size: tuple[int, int]) -> Count:
    return (mel_lengths + size[0] - 1) // size[0] * (ops.BANDS // size[1])


def leading_slots(counts: Tensor, slots: int) -> Tensor:
    """The `ids` of clips that have their first `counts` patches."""
    columns = torch.arange(slots, device=counts.device)
    ids = slots * torch.arange(counts.shape[0], device=counts.device)[:, None] + columns
    return ids.where(columns < counts[:, None], -1)


class Positions(nn.Module):
    """An embedding for each time step, one for each place within a step, and one for the modality."""

    def __init__(self, steps: int, grid: tuple[int, int], width: int) -> None:
        super().__init__()
        self.grid = grid
        self.time = learned(steps, width)
        self.place = learned(grid[0] * grid[1], width)
        self.modality = learned(width)

    def forward(self, slots: int, grid: tuple[int, int]) -> Tensor:
        place = resize_positions(self.place, self.grid, grid)
        return (self.time[: slots // len(place), None] + (place + self.modality)).flatten(0, 1)


class PatchEmbedding(nn.Module):
    def __init__(self, channels: int, size: tuple[int, int], steps: int, grid: tuple[int, int], width: int) -> None:
        super().__init__()
        self.size = size
        flat = nn.init.xavier_uniform_(torch.empty(width, channels * size[0] * size[1]))
        self.weight = nn.Parameter(flat.view(width, channels, size[0], size[1]))
        self.bias = nn.Parameter(torch.zeros(width))
        self.positions = Positions(steps, grid, width)

    def forward(self, plan: PatchPlan) -> Tensor:
        positions = self.positions(plan.slots, step_grid(plan.source, self.size)) + self.bias
        return ops.patch_embedding(plan.source, plan.ids, self.weight, positions, plan.heights)


def patch_values(patches: Patches, dtype: torch.dtype) -> Tensor:
    """[patches, channels * height * width], for a projection that must be called instead of being fused."""
    device = patches.source.device
    heights = None if patches.heights is None else ops.to_device(patches.heights, device)
    return ops.gather_patches(patches.source, ops.to_device(patches.index, device), heights, patches.size, dtype)
