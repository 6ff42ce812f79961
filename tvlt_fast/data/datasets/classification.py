"""Sets of labelled clips that come with tables of their own: UCF-101, ESC-50, UrbanSound8K and Speech Commands."""

import dataclasses
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from ..sources.folder_tables import FileFinder
from ..sources.listing import AUDIO_SUFFIXES, VIDEO_SUFFIXES, files_below
from ..sources.manifest import Manifest
from ..sources.tables import read_table
from .common import lines_of


@dataclasses.dataclass(frozen=True)
class TableLayout:
    """A dataset that is one table and the files that it names, anywhere in the folder."""

    tables: tuple[str, ...]  # where the table may be; mirrors move it to the top
    columns: dict[str, str]  # ours, and the table's name for each; the others are left out

    def read(self, folder: Path) -> pa.Table:
        path = next(folder / name for name in self.tables if (folder / name).exists())
        table = read_table(path, (self.columns["video"],))
        rows = pa.table({ours: table[theirs] for ours, theirs in self.columns.items()})
        return _located(folder, path, rows)


ESC_50 = TableLayout(
    ("meta/esc50.csv", "esc50.csv"), {"video": "filename", "label": "category", "fold": "fold", "group": "src_file"}
)
# Its start and end are times in the recordings that the clips were cut from.
URBAN_SOUND = TableLayout(
    ("metadata/UrbanSound8K.csv", "UrbanSound8K.csv"),
    {"video": "slice_file_name", "label": "class", "fold": "fold", "group": "fsid"},
)


def read_ucf_101(folder: Path) -> pa.Table:
    """Read the first of its three splits. Only its training list numbers the classes, so the folders name them."""
    lists = folder / "ucfTrainTestlist"
    rows = [
        {"video": line.split()[0], "label": line.partition("/")[0], "split": split}
        for split in ("train", "test")
        for line in lines_of(lists / f"{split}list01.txt")
    ]
    return _located(folder, lists, pa.Table.from_pylist(rows))


def read_speech_commands(folder: Path) -> pa.Table:
    """Hold out the files that its two lists name, and leave out the long recordings of noise."""
    paths = pa.array(sorted(files_below(folder, (".wav",))))
    parts = pc.extract_regex(paths, r"^(?P<label>[^/]+)/(?P<speaker>[^/_]+)_nohash_\d+\.wav$")
    splits = pa.repeat("train", len(paths))
    for split, name in (("val", "validation_list.txt"), ("test", "testing_list.txt")):
        splits = pc.if_else(pc.is_in(paths, pa.array(lines_of(folder / name), pa.string())), split, splits)
    columns = {"video": paths, "label": parts.field("label"), "speaker": parts.field("speaker"), "split": splits}
    return pa.table(columns).filter(parts.is_valid())


def _located(folder: Path, source: Path, rows: pa.Table) -> pa.Table:
    finder = FileFinder(folder, list(files_below(folder, VIDEO_SUFFIXES + AUDIO_SUFFIXES)))
    return finder.locate(Manifest(str(source), folder, rows))
