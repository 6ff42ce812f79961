"""What the loader hands to a task. It needs no media library, so a benchmark can build one too."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

import tvlt_kernels as ops

from .settings import Settings, setting

Cells = dict[str, Any]  # one row of a manifest, by column


@dataclasses.dataclass(frozen=True)
class ClipSettings(Settings):
    num_frames: int = setting(8, "frames a clip", low=1, high=4096)
    window_samples: int = setting(524_287, "the longest window, in samples at 44.1 kHz", low=1, high=3600 * 44_100)
    frame_height: int = setting(224, "a frame's height in pixels", low=16, high=4096)
    frame_width: int = setting(224, "a frame's width in pixels", low=16, high=4096)
    letterbox: bool = setting(False, "pad the whole frame with black instead of cropping its centre")
    middle_frames: bool = setting(False, "take each frame from the middle of its share of the window, not its start")
    sample_rate: int = setting(ops.SAMPLE_RATE, "the waveform's rate", low=1000, high=192_000)
    speech_probability: float = setting(0.15, "the share of clips whose speech spans are hidden first", high=1)

    @property
    def window_seconds(self) -> float:
        return self.window_samples / ops.SAMPLE_RATE


@dataclasses.dataclass(frozen=True)
class Needs:
    """What a task reads. A row that lacks something required counts as unreadable."""

    sound: bool = True
    text_columns: tuple[str, ...] = ()  # the first that is filled gives a clip's text, and failing that its captions
    sound_required: bool = False
    text_required: bool = False
    frames: bool = True
    frames_required: bool = True  # if not, a sound file gives a clip with no frames


SOUND = Needs()


@dataclasses.dataclass  # not frozen, like `Batch`
class ClipInfo:
    row: int  # in the manifest
    seed: int  # of the task's own random choices for this clip
    samples: int  # 0 if it has no sound
    partner: int | None = None  # where `Batch.video` has frames from another source video, to serve as a negative
    speech: tuple[tuple[float, float], ...] = ()  # spans in seconds, if the detector was run on this clip
    text: str = ""  # the row's own, or else the captions within the window
    words: tuple[tuple[float, str], ...] = ()  # those within the window, each with its time as a share of the window
    captions: tuple[str, ...] = ()  # the few nearest to the window, nearest first
    cells: Cells = dataclasses.field(default_factory=dict)  # the row's labels and other columns
    origin: tuple[str, float] = dataclasses.field(default=("", 0.0), compare=False)  # its frames' file and time
    window: tuple[float, float] = dataclasses.field(default=(0.0, 0.0), compare=False)  # its start and end in its file
    partner_seed: int = 0  # so that a borrowed partner's frames are augmented as in its own batch

    def random(self, purpose: str) -> np.random.Generator:
        """A generator for each purpose, so that switching one choice off leaves the others as they were."""
        return np.random.default_rng([self.seed, *purpose.encode()])

    def words_by_part(self, parts: int) -> list[list[str]]:
        """For each of so many equal parts of the window."""
        found: list[list[str]] = [[] for _ in range(parts)]
        for share, word in self.words:
            found[int(share * parts)].append(word)
        return found


@dataclasses.dataclass  # not frozen, as Lightning assigns every field of its own copy when it casts a batch
class Batch:
    clips: list[ClipInfo]
    video: Tensor  # uint8 [clips, frames, 3, height, width], then up to two partners from the neighbouring batches
    frame_counts: list[int]  # for each row of `video`
    waveforms: Tensor  # float32 [clips, samples], padded
    skipped: list[tuple[str, str]] = dataclasses.field(default_factory=list)  # unreadable files, and why
    num_frames: int = 1  # that were asked for; a batch of images has only one
    repeats: Tensor | None = None  # for merging patches: `find_repeats` of `video`, which stays on the host
    warped_mel: Tensor | None = None  # augmentation's, which `mel` then returns

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "waveforms" and name in vars(self):
            # Lightning's bf16-true casts every float tensor. Rounding the sound would add noise at about -55 dB,
            # well within the log-Mel's 80 dB, so it stays as it is.
            if value.dtype in (torch.bfloat16, torch.float16):
                return
            vars(self).pop("_mel", None)
        super().__setattr__(name, value)

    def pin_memory(self) -> Self:
        return dataclasses.replace(self, video=self.video.pin_memory(), waveforms=self.waveforms.pin_memory())

    def to(self, device: torch.device) -> Self:
        video = self.video.to(device, non_blocking=True)
        waveforms = self.waveforms.to(device, non_blocking=True)
        return dataclasses.replace(self, video=video, waveforms=waveforms)

    def subset(self, places: Sequence[int]) -> Self:
        """Take the clips at these places, without their partners."""
        if list(places) == list(range(len(self.video))):
            return self
        index = torch.tensor(places)
        on_device = ops.to_device(index, self.video.device)
        return dataclasses.replace(
            self,
            clips=[dataclasses.replace(self.clips[place], partner=None) for place in places],
            video=self.video.index_select(0, on_device),
            frame_counts=[self.frame_counts[place] for place in places],
            waveforms=self.waveforms.index_select(0, on_device),
            repeats=None if self.repeats is None else self.repeats[index],
            warped_mel=None if self.warped_mel is None else self.warped_mel.index_select(0, on_device),
        )

    def own_video(self) -> Tensor:
        """Without the borrowed partners, and with an image's one frame shown throughout."""
        video = self.video[: len(self.clips)]
        frames = max(self.video.shape[1], self.num_frames)
        if all(count == frames for count in self.frame_counts):
            return video
        return torch.stack(
            [clip[:count].expand(frames, -1, -1, -1) for clip, count in zip(video, self.frame_counts, strict=False)]
        )

    @property
    def mel_lengths(self) -> list[int]:
        """0 for a clip with no sound, which then has no audio tokens; silence has its full length."""
        return [ops.count_mel_frames(clip.samples) if clip.samples else 0 for clip in self.clips]

    def mel(self) -> Tensor:
        """[clips, frames, 128]. It is computed once, however many objectives ask."""
        return self._mel if self.warped_mel is None else self.warped_mel

    @functools.cached_property
    def _mel(self) -> Tensor:
        return ops.log_mel(self.waveforms, [clip.samples for clip in self.clips])[0]
