"""The one form that every source of data takes: a table with a row for each segment.

It stays in Arrow's buffers, which forked workers share, so ten million rows are in memory once.
"""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...batch import Cells
from ...errors import DataError, MediaError
from ...media import captions
from ...media.captions import Cue
from ...media.segment import Member, Segment, ShardEntry
from ...remote import store
from .cells import decoded
from .listing import as_text, path_below
from .tables import ROW, read_table
from .time_columns import seconds_in, with_start_and_end

SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validate", "validation", "dev"), "val")
FILE_COLUMNS = ("video", "image", "audio")  # a table needs one of them
STORED_COLUMNS = tuple(f"shard_{field.name}" for field in dataclasses.fields(ShardEntry))
PLACE_COLUMNS = (ROW, "video", "audio", "start", "end", "captions", "source_video", "source_start", *STORED_COLUMNS)
PLACE_COLUMNS += ("source_size", "shard_has_sound", "shard_has_picture", "shard_crc32")
PICTURE_COLUMNS = ("folder_frame_rate", "boxes_file", "drawn_boxes")
ARCHIVE = "#archive"  # the file that holds a row's media, if that is inside another (see archives.py)
MEMBER_COLUMNS = (ARCHIVE, "#video_offset", "#video_size", "#audio_offset", "#audio_size")
PLACE_COLUMNS += PICTURE_COLUMNS + MEMBER_COLUMNS
CUES = pa.list_(
    pa.struct({"start": pa.float64(), "end": pa.float64(), "text": pa.string(), "word_offsets": pa.list_(pa.float64())})
)


@dataclasses.dataclass(frozen=True)
class Manifest:
    name: str  # for messages
    root: Path  # what relative paths start from
    table: pa.Table
    url: str = ""  # what they start from instead, in object storage; `root` then holds copies of the tables

    @classmethod
    def read(cls, path: Path, aliases: Mapping[str, tuple[str, ...]] | None = None) -> Self:
        """Read a table. Where it lacks one of the columns in `aliases`, the first of that one's aliases serves."""
        aliases = dict(aliases or {})
        table = read_table(path, FILE_COLUMNS + aliases.get("video", ()))
        if set(FILE_COLUMNS) & set(table.column_names):  # an id or a name beside it is something else
            aliases.pop("video", None)
        for ours, theirs in aliases.items():
            found = next((name for name in (ours, *theirs) if name in table.column_names), None)
            table = table.rename_columns([ours if name == found else name for name in table.column_names])
        raw = cls(str(path), path.parent, table)
        return cls.of(raw.name, raw.root, with_start_and_end(raw, raw._main_files()) if len(raw) else raw.table)

    @classmethod
    def of(cls, name: str, root: Path, table: pa.Table) -> Self:
        """Check a table and bring its columns to their standard types."""
        if not len(table):
            raise DataError(f"{name} lists no videos")
        if ROW not in table.column_names:
            table = table.append_column(ROW, pa.array(np.arange(1, len(table) + 1)))
        raw = cls(name, root.absolute(), table)
        columns = dict(zip(table.column_names, table.columns, strict=True))
        columns["video"] = raw._main_files()
        columns.pop("image", None)
        seconds = functools.partial(seconds_in, raw)
        tidiers: dict[str, Callable[[str], pa.ChunkedArray]] = {
            "audio": raw._paths,
            "start": seconds,
            "end": seconds,
            "split": raw._splits,
        }
        tidiers |= {"captions": raw._captions, "boxes_file": raw._paths, "folder_frame_rate": raw._frame_rates}
        columns |= {column: tidy(column) for column, tidy in tidiers.items() if column in columns}
        if "audio" in columns:  # a sound with no picture is its row's main file
            columns["audio"] = pc.if_else(pc.is_valid(raw._pictures()), columns["audio"], None)
            if not (raw.has("video") or raw.has("image")):
                del columns["audio"]
        if ("boxes_file" in columns) != ("drawn_boxes" in columns):
            raise DataError(f"{name} has only one of the columns boxes_file and drawn_boxes; give both")
        if "end" in columns:
            start = pc.fill_null(columns["start"], 0.0) if "start" in columns else 0.0
            raw.refuse_rows(pc.less_equal(columns["end"], start), "end", "is not after start")
        return dataclasses.replace(raw, table=pa.table(columns))

    def __len__(self) -> int:
        return len(self.table)

    def has(self, column: str) -> bool:
        return self.table.schema.get_field_index(column) >= 0

    def cell(self, row: int, column: str) -> Any:
        return decoded(column, self.table[column][row].as_py()) if self.has(column) else None

    def path_of(self, name: str) -> str:
        """Give the path of the file that a cell names. Only a source in object storage gives URLs."""
        return store.joined(self.url, name) if self.url and not os.path.isabs(name) else path_below(self.root, name)

    def segment(self, row: int) -> Segment:
        video, audio, start, end = (self.cell(row, column) for column in ("video", "audio", "start", "end"))
        if self.is_prepared:  # its frames are painted already, and its other columns are the user's own
            stored = ShardEntry(*(self.cell(row, column) for column in STORED_COLUMNS))
            return Segment(self.path_of(video), None, start or 0.0, end, stored)
        members = {}
        for column, name in (("video", video), ("audio", audio)):
            if (offset := self.cell(row, f"#{column}_offset")) is not None:
                archive = self.path_of(self.cell(row, ARCHIVE))
                members[self.path_of(name)] = Member(archive, offset, self.cell(row, f"#{column}_size"))
        boxes_file = self.cell(row, "boxes_file")
        return Segment(
            self.path_of(video),
            audio and self.path_of(audio),
            start or 0.0,
            end,
            frame_rate=self.cell(row, "folder_frame_rate"),
            boxes_file=boxes_file and self.path_of(boxes_file),
            drawn_boxes=(boxes_file and self.cell(row, "drawn_boxes")) or (),
            members=members,
        )

    @property
    def is_prepared(self) -> bool:
        return self.has(STORED_COLUMNS[0])

    @property
    def sources(self) -> pa.ChunkedArray:
        """The video that each row was cut from. Rows that share one are never each other's negative."""
        return self.table["source_video" if self.has("source_video") else "video"]

    def source(self, row: int) -> str:
        return os.path.realpath(self.root / self.sources[row].as_py())

    def source_time(self, row: int, time: float) -> float:
        return time + (self.cell(row, "source_start") or 0.0)

    def describe(self, row: int) -> Cells:
        """Say which clip a result is about, in the user's own terms."""
        start, end = self.cell(row, "start"), self.cell(row, "end")
        if self.is_prepared:
            start = self.source_time(row, 0)
            end = start + self.cell(row, "shard_seconds")
        times = {"start": start or 0.0, "end": end} if self.is_prepared or self.has("start") or self.has("end") else {}
        return (
            {"file": self.sources[row].as_py()}
            | times
            | ({"audio": self.cell(row, "audio")} if self.has("audio") else {})
        )

    @functools.cached_property
    def own_columns(self) -> list[str]:
        """The columns that say what a clip means, and not where it is."""
        return [name for name in self.table.column_names if name not in PLACE_COLUMNS]

    def cells(self, row: int) -> Cells:
        return {name: decoded(name, self.table[name][row].as_py()) for name in self.own_columns}

    def all_cells(self) -> Iterator[Cells]:
        for batch in self.table.select([ROW, *self.own_columns]).to_batches(4096):
            for cells in batch.to_pylist():
                yield {name: decoded(name, cell) for name, cell in cells.items()}

    def caption_file(self, row: int) -> str | None:
        """Find the caption file that the row's cell names, or else the one beside its video."""
        given = self.cell(row, "captions")
        if given is not None or self.is_prepared or self.has(ARCHIVE):
            return self.path_of(given) if isinstance(given, str) else None
        try:
            return captions.beside(self.segment(row).video)
        except MediaError:
            if self.cell(row, "text"):  # it can do without the captions that it cannot choose among
                return None
            raise

    def cues(self, row: int) -> list[Cue] | None:
        """Read the row's timed captions, from its cell or from its caption file."""
        given = self.cell(row, "captions")
        if not isinstance(given, list):
            path = self.caption_file(row)
            return captions.read_cues(path) if path else None
        try:
            return [_as_cue(listed) for listed in given]
        except (KeyError, TypeError, ValueError) as error:
            problem = "its row's captions must list objects with a start and an end in seconds, and text"
            raise MediaError(self.segment(row).video, problem) from error

    def select(self, keep: Any) -> Self:
        return dataclasses.replace(self, table=self.table.filter(keep))

    def with_cells(self, cells: Cells) -> Self:
        """Give every row the same value in these columns."""
        replaced = [*cells, *(("#audio_offset", "#audio_size") if "audio" in cells else ())]
        table = self.table.drop_columns([name for name in replaced if self.has(name)])
        for name, value in cells.items():
            value = as_text(value) if name == "audio" else value
            table = table.append_column(name, pa.array([value] * len(table)))
        return dataclasses.replace(self, table=table)

    def sample(self, most: int) -> Self:
        """Take at most `most` rows, always the same ones."""
        return self.select(np.random.default_rng(0).permutation(len(self)) < most)

    def refuse_rows(self, wrong: Any, column: str, problem: str) -> None:
        """Raise for the first row that `wrong` flags, naming it and its cell."""
        row = pc.index(wrong, True).as_py()
        if row >= 0:
            value = self.cell(row, column)
            cell = column if value is None else f"{column} {value!r}"
            others = pc.sum(wrong).as_py() - 1
            also = f" (and likewise in {others} more rows)" if others else ""
            raise DataError(f"{self.name}, row {self.cell(row, ROW)}: {cell} {problem}{also}")

    def text(self, column: str) -> pa.ChunkedArray:
        try:
            return self.table[column].cast(pa.string())
        except pa.ArrowException as error:
            raise DataError(f"{self.name}: column {column} holds {self.table[column].type}, not text") from error

    def _paths(self, column: str) -> pa.ChunkedArray:
        paths = self.text(column)
        if pc.any(pc.match_substring(paths, "\\")).as_py():  # written on Windows
            paths = pc.replace_substring(paths, "\\", "/")
        dotted = pc.starts_with(paths, "./")
        if pc.any(dotted).as_py():
            paths = pc.if_else(dotted, pc.utf8_slice_codeunits(paths, 2), paths)
        return paths

    def _pictures(self) -> pa.ChunkedArray:
        names = [name for name in ("video", "image") if self.has(name)]
        columns = [self._paths(name) for name in names]
        if len(columns) == 2:
            self.refuse_rows(pc.and_(*map(pc.is_valid, columns)), "image", "stands beside a video; give one of them")
        return functools.reduce(pc.coalesce, columns or [pa.chunked_array([pa.nulls(len(self), pa.string())])])

    def _main_files(self) -> pa.ChunkedArray:
        """Each row's video or image, or failing that its sound."""
        files = pc.coalesce(self._pictures(), self._paths("audio")) if self.has("audio") else self._pictures()
        self.refuse_rows(pc.is_null(files), next(filter(self.has, FILE_COLUMNS)), "is empty")
        return files

    def _captions(self, column: str) -> pa.ChunkedArray:
        kind = self.table[column].type
        if not pa.types.is_nested(kind):
            is_listed = pc.match_substring_regex(self.text(column), r"(?s)^\[.*\]$")  # where a backslash is an escape
            return pc.if_else(is_listed, self.text(column), self._paths(column))
        if not {"start", "end", "text"} <= set(getattr(getattr(kind, "value_type", None), "names", ())):
            raise DataError(f"{self.name}: captions must name a file, or list objects with start, end and text")
        return self.table[column]

    def _splits(self, column: str) -> pa.ChunkedArray:
        places = pc.index_in(pc.utf8_lower(self.text(column)), pa.array(list(SPLITS)))
        self.refuse_rows(pc.is_null(places), column, "must be train, val or test")
        return pc.take(pa.array(list(SPLITS.values())), places)

    def _frame_rates(self, column: str) -> pa.ChunkedArray:
        cells = pc.replace_substring(self.text(column), ",", ".")
        cells = pc.if_else(pc.equal(cells, "nan"), None, cells)  # how pandas writes an empty cell
        is_positive = pc.match_substring_regex(cells, r"^(0*[1-9]\d*\.?\d*|0*\.0*[1-9]\d*)$")
        self.refuse_rows(pc.invert(is_positive), column, "must be a number of frames a second, more than 0")
        return cells.cast(pa.float64())


def _as_cue(listed: dict[str, Any]) -> Cue:
    start = float(listed["start"] or 0)
    end = float(listed["end"] or 0)
    return Cue(start, end, str(listed["text"] or ""), tuple(listed.get("word_offsets") or ()))
