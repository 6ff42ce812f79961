"""A rank's micro-batches, step by step."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Generator, Iterator

import torch
from torch import Tensor

from ..batch import Batch
from ..data.loading.decoders import DaliCodecs
from ..data.loading.loader import load_batches
from ..data.loading.sampling import share_out
from ..data.sources.manifest import Manifest
from ..models.merging import merge_threshold_of
from ..ranks import Ranks
from ..recipes.recipe import Recipe
from ..tasks import Task
from .augment import with_repeats
from .micro_batch import starting_micro_batch
from .step import MicroBatches
from .unreadable import Unreadable

HELD_WHOLE = 32  # clips; a step of no more is decoded before it starts


@dataclasses.dataclass(frozen=True)
class Stream:
    """Micro-batches that are decoded while they are iterated, so that a large step is never all in memory."""

    length: int
    reads: Iterator[Iterator[Batch]]

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Batch]:
        return next(self.reads)


class Feed:
    def __init__(
        self,
        task: Task,
        recipe: Recipe,
        rows: Manifest,
        ranks: Ranks,
        first_step: int,
        decoder: str | DaliCodecs = "pyav",
    ) -> None:
        self.rows = rows
        self._task = task
        self._settings = settings = recipe.training
        self._ranks = ranks
        self._workers = ranks.loader_workers(settings.workers)
        self._load = functools.partial(
            load_batches, rows, settings=recipe.clips, needs=task.needs, seed=settings.seed, training=True
        )
        merges = merge_threshold_of(task.model) > 0
        finish = functools.partial(with_repeats, settings=settings, model=task.model) if merges else None
        self._decode = functools.partial(
            self._load, workers=self._workers, device=ranks.device, decoder=decoder, finish=finish
        )
        self._loaders = contextlib.ExitStack()
        self.unreadable = Unreadable()
        self.seconds_waited = 0.0
        self.restart(first_step, min(ranks.gather(starting_micro_batch(recipe, task, ranks))))

    def restart(self, first_step: int, micro_batch: int) -> None:
        """Read on from `first_step`. A step has the same clips whatever its micro-batches."""
        self.close()
        self.micro_batch = micro_batch
        steps = range(first_step, self._settings.steps)
        self._length = len(self._spans(0, micro_batch))
        self._holds_step = self._settings.batch <= HELD_WHOLE or (self._task.contrasts_clips and self._length == 1)
        self._reads = 2 if self._task.contrasts_clips and not self._holds_step else 1  # two for gradient caching
        spans = (span for step in steps for span in self._reads * self._spans(step, micro_batch))
        self._batches = self._loaders.enter_context(contextlib.closing(self._decode(spans)))

        header_workers = -(-self._workers // 4)
        # One job a worker makes a step, and each worker runs two jobs ahead. They start only if they are asked.
        self._headers_a_job = -(-self._settings.batch // (self._ranks.world_size * max(header_workers, 1)))
        spans = (span for step in steps for span in self._spans(step, self._headers_a_job))
        headers = self._load(spans, workers=header_workers, device=torch.device("cpu"), headers_only=True)
        self._headers = self._loaders.enter_context(contextlib.closing(headers))

    def read_step(self, step: int) -> tuple[MicroBatches, Tensor | None]:
        """Return the arguments of `Trainer.train_step`. Steps must be asked for in order."""
        if self._holds_step:
            return list(self._take(self._batches)), None
        return Stream(self._length, self._read_repeatedly(step)), self._estimate_counts()

    def close(self) -> None:
        self._loaders.close()

    def _estimate_counts(self) -> Tensor | None:
        """Count by the files' headers. That is wrong for a file which then fails to decode, and is replaced."""
        if self._task.contrasts_clips:  # gradient caching counts in its first pass
            return None
        if self._task.counts_every_clip:
            clips = sum(map(len, self._spans(0, self.micro_batch)))
            return torch.full([len(self._task.loss_weights)], clips, dtype=torch.float64)
        jobs = len(self._spans(0, self._headers_a_job))
        return self._task.count_terms(self._wait_for(self._headers) for _ in range(jobs))

    def _read_repeatedly(self, step: int) -> Iterator[Iterator[Batch]]:
        for _ in range(self._reads):
            yield self._take(self._batches)
        while True:
            yield self._read_again(step)

    def _read_again(self, step: int) -> Generator[Batch, None, None]:
        """Use new workers, as the others have gone on to later steps."""
        with contextlib.closing(self._decode(self._spans(step, self.micro_batch))) as batches:
            yield from self._take(batches)

    def _take(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for _ in range(self._length):
            batch = self._wait_for(batches)
            self.unreadable.note(batch)
            yield batch

    def _wait_for(self, batches: Iterator[Batch]) -> Batch:
        began = time.perf_counter()
        batch = next(batches)
        self.seconds_waited += time.perf_counter() - began
        return batch

    def _spans(self, step: int, size: int) -> list[range]:
        positions = range(step * self._settings.batch, (step + 1) * self._settings.batch)
        return share_out(positions, self._ranks.rank, self._ranks.world_size, size)
