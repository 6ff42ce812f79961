"""Published datasets, read from their own layouts into the one manifest form. docs/datasets.md shows each layout."""

import functools
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa

from ...errors import DataError
from ..sources.manifest import Manifest
from . import classification, kinetics, mosei, pretraining, retrieval, tvqa, vcr, vqa, youtube

# Each is recognised by any one of its marks.
READERS = {
    "HowTo100M and YT-Temporal": (("videos_ht", "videos_yt"), pretraining.read),
    "MSR-VTT": (("annotation/MSR_VTT.json",), retrieval.read_msr_vtt),
    "YouCook2": (("youcookii_annotations_trainval.json",), retrieval.read_youcook2),
    "CrossTask": (("tasks_primary.txt",), retrieval.read_crosstask),
    "CMU-MOSEI": (("labels/label_file_*.csv", "labels_emotion/label_file_*.csv"), mosei.read),
    "VQA": (("*OpenEnded_mscoco_*_questions.json",), vqa.read_official),
    "TVQA": (tuple(tvqa.TABLES), tvqa.read),
    "UCF-101": (("ucfTrainTestlist/trainlist01.txt",), classification.read_ucf_101),
    "ESC-50": (classification.ESC_50.tables, classification.ESC_50.read),
    "UrbanSound8K": (classification.URBAN_SOUND.tables, classification.URBAN_SOUND.read),
    "Speech Commands": (("_background_noise_",), classification.read_speech_commands),
    "AudioSet": (tuple(youtube.AUDIOSET_TABLES), youtube.read_audioset),
    "VGGSound": ((youtube.VGGSOUND_TABLE,), youtube.read_vggsound),
}


def read(folder: Path) -> Manifest | None:
    """Read the folder as the dataset that it looks like; None if it looks like none."""
    found = recognise(folder, lambda mark: any(folder.glob(mark)))
    return _read_as(folder, *found) if found else None


def recognise(folder: Path, has: Callable[[str], bool]) -> tuple[str, Callable[[Path], pa.Table]] | None:
    """Give the name and the reader of the dataset, by the marks that the folder `has`, or else by its tables."""
    for name, (marks, reader) in READERS.items():
        if any(map(has, marks)):
            return name, reader
    if vcr.tables_in(folder):  # first, as its tables would pass for VQA's
        return "VCR", vcr.read
    if vqa.is_authors(folder):
        return "VQA", vqa.read_authors
    if retrieval.is_places(folder):
        return "Places audio captions", retrieval.read_places
    return ("Kinetics", kinetics.read) if kinetics.tables_in(folder) else None


def read_kinetics_table(path: Path) -> Manifest | None:
    """Read the clips that one of Kinetics' own tables lists; None for any other file."""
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
