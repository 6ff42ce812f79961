"""The loader as a PyTorch dataset, for a training loop of your own."""

import dataclasses
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from ...batch import Batch, ClipSettings, Needs
from ...errors import SettingError
from ...ranks import Ranks, find_device
from ..shards.shard_index import check_serves
from ..sources.source import is_sound_only, open_source
from ..sources.splits import rows_of_split
from .batching import stack_clips
from .jobs import draw_clip
from .loader import load_batches
from .row_decoder import Decoded, RowDecoder
from .sampling import partner_position, position_random, share_out
from .workers import Workers

logger = logging.getLogger("tvlt_fast")


@dataclasses.dataclass(frozen=True)
class Sample:
    """One row of a `ClipDataset`, for `collate`."""

    clip: Decoded | None  # None for an unreadable row outside training
    skipped: list[tuple[str, str]]
    settings: ClipSettings


class ClipDataset(torch.utils.data.Dataset[Sample]):
    """The clips of any SOURCE, for `DataLoader(dataset, collate_fn=collate)`. Keywords are a recipe's clip fields.

    In `training`, windows and masks are drawn anew from torch's generator at each read, and another row
    replaces an unreadable one. Otherwise they are fixed, and an unreadable row is left out of its batch.
    Of data with a `split` column, the default `split` is train in training, and otherwise test or else val.
    """

    def __init__(
        self,
        source: str | os.PathLike,
        split: str | None = None,
        *,
        training: bool = True,
        text: bool = False,
        **clip_fields: Any,
    ) -> None:
        known = [field.name for field in dataclasses.fields(ClipSettings)]
        for name in clip_fields:
            if name not in known:
                raise SettingError(f"a clip has no field {name}; it has {', '.join(known)}")
        self.settings = ClipSettings(**clip_fields)
        self.training = training
        self.manifest = open_source(source)
        check_serves(self.manifest, self.settings)
        if split != "all" and (split or self.manifest.has("split")):
            _, self.manifest = rows_of_split(self.manifest, split or ("train" if training else None))
        self._needs = Needs(text_columns=("text",) if text else (), frames_required=not is_sound_only(self.manifest))
        self._decoder = RowDecoder(self.manifest, self.settings, self._needs, Workers(0), training)
        self._reported: set[str] = set()

    def __len__(self) -> int:
        return len(self.manifest)

    def __getitem__(self, index: int) -> Sample:
        row = range(len(self))[index]
        position = int(torch.randint(2**62, ())) if self.training else row
        skipped: list[tuple[str, str]] = []
        clip = draw_clip(self._decoder, position_random(0, position), row, skipped)
        self._report(skipped)
        return Sample(clip, skipped, self.settings)

    def batches(
        self, batch_size: int, *, epoch: int = 0, seed: int = 0, workers: int = -1, rank: int = 0, world_size: int = 1
    ) -> Iterator[Batch]:
        """Yield one epoch from the trainer's own loader, which survives a file that crashes or hangs the decoder.

        In training, every choice follows from `seed` and `epoch`, and all ranks get equally many whole batches: the
        last is filled up from the next epoch. Otherwise each row comes once.
        """
        if batch_size < 1 or not 0 <= rank < world_size:
            raise SettingError("batch_size must be at least 1, and rank from 0 to world_size - 1")
        positions = range(len(self))
        if self.training:
            step = batch_size * world_size
            first = epoch * len(self)
            positions = range(first, first + -(-len(self) // step) * step)
        spans = share_out(positions, rank, world_size, batch_size)
        device = find_device()
        workers = min(Ranks(device).loader_workers(workers), len(spans))
        for batch in load_batches(
            self.manifest,
            spans,
            self.settings,
            self._needs,
            seed=seed,
            training=self.training,
            workers=workers,
            device=device,
        ):
            self._report(batch.skipped)
            yield batch

    def _report(self, skipped: Iterable[tuple[str, str]]) -> None:
        for path, reason in skipped:
            if path not in self._reported:
                self._reported.add(path)
                logger.warning("Skipping %s: %s", path, reason)


def collate(samples: Sequence[Sample]) -> Batch:
    """Stack samples into a batch. A clip's negative is its neighbour, or else the next clip from another video."""
    clips = [sample.clip for sample in samples if sample.clip is not None]
    videos = [clip.info.origin[0] for clip in clips]
    partners = []
    for place, video in enumerate(videos):
        candidates = [partner_position(place, len(clips)), *range(place + 1, len(clips)), *range(place)]
        partners.append(next((other for other in candidates if videos[other] != video), None))
    skipped = [failure for sample in samples for failure in sample.skipped]
    return stack_clips(clips, partners, samples[0].settings, skipped)
