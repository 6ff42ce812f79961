"""The exact nearest windows of an index, by one matrix product over its mapped vectors."""

import math
from pathlib import Path

import pyarrow as pa
import torch
from torch import Tensor

import tvlt_kernels as ops

from ...data.sources.manifest import Manifest
from . import store

# Scores are first taken in float16, which halves the memory to read. For unit vectors each is then off by under 2**-10,
# so whatever lies within twice that of the cut is scored again in float32.
MARGIN = 2**-9
GROUP = 32


class Lookup:
    """An index as it was when it was opened. `refreshed` follows one that grows."""

    def __init__(self, folder: Path, opened: dict[str, store.Part] | None = None) -> None:
        self.folder = folder
        opened = opened or {}
        while True:
            self._stamp = self._current_stamp()
            self.catalogue = store.read_catalogue(folder)
            try:
                entries = self.catalogue["parts"]
                self._parts = [opened.get(entry["name"]) or store.Part(folder, entry) for entry in entries]
                return
            except store.Damaged:
                if self._current_stamp() == self._stamp:  # else `index` has just merged that part into another
                    raise

    def _current_stamp(self) -> tuple[int, int, int]:
        status = (self.folder / store.INDEX_FILE).stat()
        return status.st_ino, status.st_size, status.st_mtime_ns

    def refreshed(self) -> "Lookup":
        if self._current_stamp() == self._stamp:
            return self
        return Lookup(self.folder, {part.entry["name"]: part for part in self._parts})

    def rough_scores(self, kind: str, query: Tensor) -> Tensor:
        """Score every window, in float16. One without this `kind` of vector gets minus infinity."""
        scores = torch.empty(sum(map(len, self._parts)))
        for part, own in zip(self._parts, self._by_part(scores), strict=True):
            own.copy_(ops.dot_products(part.tensor(kind), query))
            if not (is_present := part.tensor(f"has_{kind}").numpy()).all():
                own.masked_fill_(torch.from_numpy(~is_present), -math.inf)
        return scores

    def best(self, kind: str, query: Tensor, rough_scores: Tensor, count: int) -> tuple[Manifest, list[float]]:
        """Return the `count` best windows, or as many as there are, best first, and their cosines."""
        tables = []
        cosines = [torch.zeros(0)]
        is_near = rough_scores >= max(_lower_bound(rough_scores, count) - MARGIN, -2)
        for part, own in zip(self._parts, self._by_part(is_near), strict=True):
            rows = own.numpy().nonzero()[0]
            if len(rows):
                exact = part.tensor(kind)[rows].float() @ query
                kept = exact.argsort(descending=True, stable=True)[:count]
                tables.append(part.places.take(rows[kept.numpy()]))
                cosines.append(exact[kept])
        scores, order = torch.cat(cosines).sort(descending=True, stable=True)
        table = (
            pa.concat_tables(tables, promote_options="permissive").take(order[:count].numpy())
            if tables
            else pa.table({})
        )
        return Manifest(str(self.folder), Path(self.catalogue["root"]), table), scores[:count].tolist()

    def _by_part(self, values: Tensor) -> tuple[Tensor, ...]:
        return values.split([len(part) for part in self._parts]) if self._parts else ()


def _lower_bound(scores: Tensor, count: int) -> float:
    """Find a score that at least `count` reach, from the maxima of groups. That is quicker than ranking them all."""
    groups = len(scores) // GROUP
    if groups < count:
        return -math.inf
    return scores[: GROUP * groups].view(GROUP, groups).amax(0).topk(count).values[-1].item()
