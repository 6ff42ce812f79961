"""Which rows `eval` scores, and how many of them the run has trained on."""

import dataclasses
import logging
import os
from pathlib import Path

import pyarrow as pa

from ..data.sources import splits
from ..data.sources.manifest import Manifest
from ..errors import DataError
from ..models.weights import storage
from .row_record import RowRecord, identify_videos, shares_video_with
from .run_record import known_rows, open_data_of

logger = logging.getLogger("tvlt_fast")


@dataclasses.dataclass(frozen=True)
class ScoredRows:
    rows: Manifest
    split: str  # "test", "val", "train" or "all"; the rows that a run held out by itself are its "val"
    training_rows: int | None  # those that show a video that the run trained on; None if it has no record

    def announce(self) -> None:
        count = len(self.rows)
        if self.training_rows:
            share = f"{self.training_rows} of the {count}" if self.training_rows < count else f"all {count}"
            logger.warning("These scores are of training rows: the run trained on the videos of %s rows", share)
        elif self.training_rows is None and self.split == "all":
            logger.warning("These weights have no record of their training rows, which these %d may include", count)
        elif self.split == "all":
            logger.info("Scored all %d rows, none of which the run trained on", count)
        else:
            logger.info("Scored the %d rows of the %s split", count, self.split)


def choose_rows(weights: str | None, data: str | os.PathLike, split: str | None) -> ScoredRows:
    """Choose `split`, by default test or else val. Data without a `split` column has the run's, if it is its own."""
    run = _run_of(Path(weights)) if weights else None
    manifest = open_data_of(run, data)
    record = known_rows(run, manifest) if run else None
    rows = manifest
    if split != "all" and manifest.has("split"):
        split, rows = splits.rows_of_split(manifest, split)
    elif split != "all":
        own = _own_split(record, manifest, split) if record else None
        if own:
            split, rows = own
        elif split is not None:
            raise DataError(f"{manifest.name} has no split column, and the run no {split} rows in it; try --split all")
    training_rows = None if record is None else int(shares_video_with(_videos(rows), record.trained).sum())
    if split is None:
        split = "train" if training_rows == len(rows) else "all"
    return ScoredRows(rows, split, training_rows)


def _own_split(record: RowRecord, manifest: Manifest, split: str | None) -> tuple[str, Manifest] | None:
    """Find the run's own split: by default its hold-out, if this data has most of its training videos."""
    videos = _videos(manifest)
    if split is None and shares_video_with(record.rows("train"), videos).mean() <= 0.5:
        return None
    split = split or "val"
    chosen = shares_video_with(videos, record.rows(split))
    return (split, manifest.select(chosen)) if chosen.any() else None


def _videos(manifest: Manifest) -> pa.Table:
    return pa.table(identify_videos(manifest, splits.real_names(manifest)))


def _run_of(source: Path) -> Path:
    """Find the run's folder from itself, one of its checkpoints, or a file in either."""
    folder = source.parent if source.name == storage.TENSOR_FILE else source
    if folder.is_symlink():  # as `best` is
        folder = folder.parent / folder.readlink()
    folder = Path(os.path.abspath(folder))
    return folder.parent.parent if folder.parent.name == storage.CHECKPOINTS else folder
