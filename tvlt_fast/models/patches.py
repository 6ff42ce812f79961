"""Patches of video and audio: which exist, which are chosen, and how they become packed tokens.

All planning is on the host, in [clips, slots] grids; only the pixels and the tokens are on the device.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

import tvlt_kernels as ops
from tvlt_kernels import FLOATS, Lengths, check_tensor, check_values

FRAME_SIZE = 224
VIDEO_PATCH = (16, 16)
FRAME_PATCHES = (FRAME_SIZE // VIDEO_PATCH[0]) * (FRAME_SIZE // VIDEO_PATCH[1])


@dataclasses.dataclass(frozen=True)
class Patches:
    source: Tensor  # [clips, frames, channels, height, width]
    size: tuple[int, int]
    heights: Tensor | None  # each clip's lines of data
    ids: Tensor  # [rows, slots]: the patch of `source` in each slot, or -1

    @classmethod
    def of_video(cls, video: Tensor, frame_counts: Lengths | None = None) -> Self:
        check_tensor("video", video, ("clips", "frames", 3, FRAME_SIZE, FRAME_SIZE), (torch.uint8, *FLOATS))
        clips, frames = video.shape[:2]
        if frames == 0:
            raise ValueError("video must have at least one frame")
        if video.is_floating_point() and video.numel() and not video.is_meta:
            # Catches 0 to 255 as floats, while allowing for the overshoot of a resize.
            in_range = torch.linalg.vector_norm(video.detach(), torch.inf) <= 4
            check_values(in_range, "video must lie in [-1, 1] if it is not uint8")
        frame_counts = [frames] * clips if frame_counts is None else frame_counts
        counts = ops.host_lengths("frame_counts", frame_counts, clips, 1, frames) * FRAME_PATCHES
        return cls(video, VIDEO_PATCH, None, leading_slots(counts, frames * FRAME_PATCHES))

    @classmethod
    def of_mel(cls, mel: Tensor, mel_lengths: Lengths, size: tuple[int, int]) -> Self:
        check_tensor("mel", mel, ("clips", "frames", ops.BANDS))
        lengths = ops.host_lengths("mel_lengths", mel_lengths, mel.shape[0], 0, mel.shape[1])
        mel = mel[:, : max([1, *lengths.tolist()])]
        slots = int(count_audio_patches(torch.tensor(mel.shape[1]), size))
        return cls(mel[:, None, None], size, lengths, leading_slots(count_audio_patches(lengths, size), slots))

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


def count_audio_patches(mel_lengths: Tensor, size: tuple[int, int]) -> Tensor:
    return (mel_lengths + size[0] - 1) // size[0] * (ops.BANDS // size[1])


def leading_slots(counts: Tensor, slots: int) -> Tensor:
    ids = torch.arange(len(counts) * slots).view(len(counts), slots)
    return ids.where(torch.arange(slots) < counts[:, None], -1)


def number_cells(flags: Tensor) -> Tensor:
    """0, 1, 2, ... in the flagged cells, row by row, and -1 in the others."""
    return (flags.flatten().cumsum(0) - 1).view_as(flags).where(flags, -1)


class Part(NamedTuple):
    """Packed tokens, and on the host how many of them each clip has."""

    tokens: Tensor
    counts: Tensor

    @classmethod
    def repeated(cls, tokens: Tensor, clips: int) -> "Part":
        """The same token, or the same few, for every clip."""
        tokens = torch.atleast_2d(tokens)
        return cls(tokens.repeat(clips, 1), torch.full((clips,), len(tokens)))

    @classmethod
    def even(cls, tokens: Tensor) -> "Part":
        """From [clips, count, width]."""
        return cls(tokens.flatten(0, 1), torch.full(tokens.shape[:1], tokens.shape[1]))


def interleave(*parts: Part, read: Sequence[bool | Tensor] | None = None) -> tuple[Tensor, Tensor, Tensor | None]:
    """Join the parts into one sequence a clip: the arguments of a Transformer.

    `read` says whose outputs are wanted: for each part, all its tokens, none, or a flag for each.
    """
    tokens, counts = zip(*parts, strict=True)
    order = torch.cat([torch.repeat_interleave(count) for count in counts]).argsort(stable=True)
    wanted = None
    if read is not None:
        wanted = torch.cat([torch.as_tensor(flags).expand(len(each)) for flags, each in zip(read, tokens, strict=True)])
        wanted = wanted[order]
    # A scatter, whose backward is a plain gather. A gather's would fill with zeros and then add atomically.
    apart = torch.cat(tokens)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order)))
    joined = torch.empty_like(apart).index_copy_(0, ops.to_device(places, apart.device), apart)
    return joined, torch.stack(counts).sum(0), wanted


def learned(*shape: int) -> nn.Parameter:
    return nn.Parameter(0.02 * torch.randn(shape))


class Positions(nn.Module):
    """An embedding for each time step, one for each place within a step, and one for the modality."""

    def __init__(self, steps: int, places: int, width: int) -> None:
        super().__init__()
        self.time, self.place, self.modality = learned(steps, width), learned(places, width), learned(width)

    def forward(self, slots: int) -> Tensor:
        return (self.time[: slots // len(self.place), None] + (self.place + self.modality)).flatten(0, 1)


class PatchEmbedding(nn.Module):
    def __init__(self, channels: int, size: tuple[int, int], steps: int, places: int, width: int) -> None:
        super().__init__()
        flat = nn.init.xavier_uniform_(torch.empty(width, channels * size[0] * size[1]))
        self.weight, self.bias = nn.Parameter(flat.view(width, channels, *size)), nn.Parameter(torch.zeros(width))
        self.positions = Positions(steps, places, width)

    def forward(self, patches: Patches) -> Part:
        return Part(self.embed(patches.source, patches.index, patches.ids.shape[1], patches.heights), patches.counts)

    def embed(self, source: Tensor, index: Tensor, slots: int, heights: Tensor | None) -> Tensor:
        return ops.patch_embedding(source, index, self.weight, self.positions(slots) + self.bias, heights)
