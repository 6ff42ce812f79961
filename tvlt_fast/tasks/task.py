"""What the trainer asks of a task."""

import abc
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from ..batch import Batch, Cells, ClipInfo, ClipSettings, Needs
from ..errors import TvltError
from ..models.base import Model
from ..ranks import Ranks
from ..settings import Settings

# One forward pass, giving sums by term. Its backward runs before the next begins, which lowers peak memory.
Pass = Callable[[], dict[str, Tensor]]
Answer = dict[str, Any]


class Rows(Protocol):
    """This rank's share of the rows to be scored. Each is given once, or not at all if it cannot be read."""

    ranks: Ranks
    micro_batch: int

    def clips(self) -> Iterator[Batch]:
        """Each row's central window, on the device."""

    def averaged(self, function: Callable[[Batch], Tensor]) -> Iterator[tuple[ClipInfo, Tensor]]:
        """For each row, the mean of `function` over its consecutive windows, weighted by duration, on the host."""


class Task(abc.ABC):
    """A task reports terms, such as a loss or a count of right answers, as sums. The trainer divides each by
    its count over the whole step, so the update does not depend on micro-batches or ranks.
    """

    settings_class: ClassVar[type[Settings]] = Settings
    models: ClassVar[tuple[str, ...]] = ("tvlt",)
    idle_parts: ClassVar[tuple[str, ...]] = ()  # of the model, which weights may therefore lack
    contrasts_clips: ClassVar[bool] = False  # each clip's loss depends on all the others of its step
    counts_every_clip: ClassVar[bool] = False  # each term has one item a clip, so its count is known without reading

    clips: ClipSettings  # set by `fit`

    def __init__(self, model: Model, settings: Any) -> None:
        self.model, self.settings = model, settings
        self.ranks = Ranks(torch.device("cpu"))  # those that share a step; the trainer sets it
        self.submission: list[Answer] = []  # what `score` leaves for an evaluation server, if anything

    def fit(self, clips: ClipSettings) -> None:
        """Raise unless the task can take such clips."""
        self.model.check_fits(clips)
        self.clips = clips

    @property
    def peers(self) -> Ranks:
        """Whose clips a contrastive loss sees. In validation, ranks do not keep in step, so only this one's."""
        return self.ranks if self.model.training else Ranks(self.ranks.device)

    @classmethod
    def labels_of(cls, settings: Any, rows: Iterable[Cells]) -> list[str]:
        """The names of the classifier's outputs, if the task has one."""
        return []

    def check_rows(self, rows: Iterable[Cells], training: bool) -> Iterator[str | None]:
        """For each row, what is wrong with its labels. A task without labels need not look at any."""
        return iter(())

    @property
    def needs(self) -> Needs:
        return Needs(self.model.reads_sound, ("text",) * self.model.reads_text, text_required=self.model.reads_text)

    @property
    @abc.abstractmethod
    def weights(self) -> dict[str, float]:
        """Each term's weight in the loss; 0 for one that is only reported."""

    @abc.abstractmethod
    def counts(self, batch: Batch) -> dict[str, int]:
        """How many items each term sums over in this batch, without touching the device."""

    @abc.abstractmethod
    def passes(self, batch: Batch) -> list[Pass]: ...

    def pictures(self, batch: Batch) -> dict[str, Tensor]:
        """uint8 [3, height, width] pictures that show how the model is doing."""
        return {}

    def count_terms(self, batches: Iterable[Batch]) -> Tensor:
        """The items that each term sums over, in the order of `weights`, on the host."""
        counts = [self.counts(batch) for batch in batches if batch.clips]
        return torch.tensor([sum(each[term] for each in counts) for term in self.weights], dtype=torch.float64)

    def means_of(self, sums: Tensor, counts: Tensor) -> dict[str, float]:
        """Each term that has any items, and the loss. Waits for the device."""
        rows = zip(self.weights, sums.tolist(), counts.tolist(), strict=True)
        means = {term: total / count for term, total, count in rows if count}
        return {"loss": sum(self.weights[term] * mean for term, mean in means.items() if self.weights[term])} | means

    def validate(self, rows: Rows) -> dict[str, float]:
        """What is logged at each checkpoint; it includes the loss."""
        sums, counts = (
            torch.zeros(len(self.weights), dtype=torch.float64, device=rows.ranks.device),
            self.count_terms([]),
        )
        for batch in rows.clips():
            counts += self.count_terms([batch])
            for forward in self.passes(batch):
                for term, total in forward().items():
                    sums[list(self.weights).index(term)] += total
        return self.means_of(rows.ranks.sum_(sums), rows.ranks.sum_(counts))

    def score(self, rows: Rows) -> dict[str, float]:
        """What `tvlt-fast eval` reports."""
        return self.validate(rows)

    def predict(self, rows: Rows) -> Iterator[tuple[ClipInfo, Answer]]:
        raise TvltError(f"a {type(self).__name__} run makes no predictions; fine-tune it, or use `tvlt-fast embed`")


def mean_of_each(records: list[dict[str, float]]) -> dict[str, float]:
    names = dict.fromkeys(name for record in records for name in record)
    columns = {name: [record[name] for record in records if name in record] for name in names}
    return {name: sum(column) / len(column) for name, column in columns.items()}
