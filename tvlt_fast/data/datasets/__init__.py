"""Published datasets, read from their own layouts into the one manifest form. docs/datasets.md shows each layout."""

import functools
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa

from ...errors import DataError
from ..sources.manifest import Manifest
from . import kinetics, mosei, pretraining, retrieval, tvqa, vcr, vqa

# Each is recognised by any one of its marks.
READERS = {
    "HowTo100M and YT-Temporal": (("videos_ht", "videos_yt"), pretraining.read),
    "MSR-VTT": (("annotation/MSR_VTT.json",), retrieval.read_msr_vtt),
    "YouCook2": (("youcookii_annotations_trainval.json",), retrieval.read_youcook2),
    "CrossTask": (("tasks_primary.txt",), retrieval.read_crosstask),
    "CMU-MOSEI": (("labels/label_file_*.csv", "labels_emotion/label_file_*.csv"), mosei.read),
    "VQA": (("*OpenEnded_mscoco_*_questions.json",), vqa.read_official),
    "TVQA": (tuple(tvqa.TABLES), tvqa.read),
}


def read(folder: Path) -> Manifest | None:
    """None if the folder is not one of them."""
    for name, (marks, reader) in READERS.items():
        if any(any(folder.glob(mark)) for mark in marks):
            return _read_as(folder, name, reader)
    if vcr.tables_in(folder):  # first, as its tables would pass for VQA's
        return _read_as(folder, "VCR", vcr.read)
    if vqa.is_authors(folder):
        return _read_as(folder, "VQA", vqa.read_authors)
    if retrieval.is_places(folder):
        return _read_as(folder, "Places audio captions", retrieval.read_places)
    return _read_as(folder, "Kinetics", kinetics.read) if kinetics.tables_in(folder) else None


def read_kinetics_table(path: Path) -> Manifest | None:
    """The clips that one of Kinetics' own tables lists; None for any other file."""
    if not kinetics.is_table(path):
        return None
    folder = path.absolute().parent
    folder = folder.parent if folder.name == "annotations" else folder
    return _read_as(folder, "Kinetics", functools.partial(kinetics.read, tables=[path]))


def _read_as(folder: Path, name: str, reader: Callable[[Path], pa.Table]) -> Manifest:
    try:
        table = reader(folder)
    except (OSError, ValueError, KeyError, TypeError, IndexError, pa.ArrowException) as error:
        cause = f"an entry has no {error}" if isinstance(error, KeyError) else str(error)
        raise DataError(f"{folder} looks like {name}, but cannot be read as it: {cause}") from error
    return Manifest.of(str(folder), folder, table)
