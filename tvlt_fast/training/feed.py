"""A rank's micro-batches, step by step, and the counts that a step's losses are divided by."""

import functools
import itertools
from collections.abc import Generator, Iterator

import torch
from torch import Tensor

from ..batch import Batch
from ..data.loading.decoders import Packing
from ..data.loading.loader import load_batches
from ..data.loading.sampling import share_out
from ..data.sources.manifest import Manifest
from ..ranks import Ranks
from ..recipes.recipe import Recipe
from ..tasks import Task
from .micro_batch import training_micro_batch

HELD_WHOLE = 32  # clips; a step of no more is decoded before it starts


class Feed:
    """The counts are needed before the first micro-batch. A large step takes them from the files' headers, read a
    step or two ahead, so that its clips are never all in memory. Neither micro-batches nor ranks change them.
    Gradient caching counts in its first pass instead, and a large step is read again for its second.
    """

    def __init__(
        self, task: Task, recipe: Recipe, rows: Manifest, ranks: Ranks, first_step: int, decoder: str | Packing = "pyav"
    ) -> None:
        self._task = task
        self._settings = settings = recipe.training
        self._ranks = ranks
        self._micro_batch = training_micro_batch(recipe, task, ranks)
        self.caches_gradients = False
        if task.can_cache_gradients:  # the ranks' shares and cards may differ, and they must all take one path
            self.caches_gradients = any(ranks.gather(len(self._spans(0, self._micro_batch)) > 1))
        self._holds_step = settings.batch <= HELD_WHOLE or (task.contrasts_clips and not self.caches_gradients)
        reads = 2 if self.caches_gradients and not self._holds_step else 1
        workers = ranks.loader_workers(settings.workers)
        steps = range(first_step, settings.steps)
        load = functools.partial(
            load_batches, rows, settings=recipe.clips, needs=task.needs, seed=settings.seed, training=True
        )
        self._decode = functools.partial(load, workers=workers, device=ranks.device, decoder=decoder)
        spans = (span for step in steps for span in reads * self._spans(step, self._micro_batch))
        self._batches = self._decode(spans)
        self._headers: Generator[Batch, None, None] | None = None
        if not (self._holds_step or self.caches_gradients or task.counts_every_clip):
            header_workers = -(-workers // 4)
            # One job a worker makes a step, and each worker runs two jobs ahead.
            self._headers_a_job = -(-settings.batch // (ranks.world_size * max(header_workers, 1)))
            spans = (span for step in steps for span in self._spans(step, self._headers_a_job))
            self._headers = load(spans, workers=header_workers, device=torch.device("cpu"), headers_only=True)

    @property
    def counts_from_headers(self) -> bool:
        """If so, they can be off: a file that then fails to decode is counted, and its stand-in is not."""
        return self._headers is not None

    def next_step(self) -> tuple[Tensor, Iterator[Batch]]:
        """This rank's counts, and its micro-batches."""
        spans = self._spans(0, self._micro_batch)
        batches = itertools.islice(self._batches, len(spans))
        if self._holds_step:
            held = list(batches)
            return self._task.count_terms(held), iter(held)
        if self._headers is None:
            return torch.full([len(self._task.loss_weights)], sum(map(len, spans)), dtype=torch.float64), batches
        headers = itertools.islice(self._headers, len(self._spans(0, self._headers_a_job)))
        return self._task.count_terms(headers), batches

    def read_again(self, step: int) -> Generator[Batch, None, None]:
        """By workers of its own, as the others have gone on to later steps."""
        return self._decode(self._spans(step, self._micro_batch))

    def next_step_twice(self) -> tuple[Iterator[Batch], Iterator[Batch]]:
        """This rank's micro-batches for each pass of gradient caching. The first must be used up first."""
        count = len(self._spans(0, self._micro_batch))
        first = itertools.islice(self._batches, count)
        if self._holds_step:
            held = list(first)
            return iter(held), iter(held)
        return first, itertools.islice(self._batches, count)

    def close(self) -> None:
        self._batches.close()
        if self._headers:
            self._headers.close()

    def _spans(self, step: int, size: int) -> list[range]:
        positions = range(step * self._settings.batch, (step + 1) * self._settings.batch)
        return share_out(positions, self._ranks.rank, self._ranks.world_size, size)
