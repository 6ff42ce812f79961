"""CSV, JSON Lines and Parquet as Arrow tables, with tidy column names and each row's number in its file."""

import contextlib
import csv
import itertools
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet

from ...errors import DataError
from .listing import MEDIA_SUFFIXES

CSV_SUFFIXES = (".csv", ".tsv", ".txt")
JSON_SUFFIXES = (".jsonl", ".ndjson")
SUFFIXES = (*CSV_SUFFIXES, *JSON_SUFFIXES, ".parquet", ".pq")
ROW = "#row"  # the column of row numbers, as a spreadsheet would show them
HEADER_ROWS = 50  # how far down the header may be
_MEDIA_SUFFIX = "|".join(map(re.escape, MEDIA_SUFFIXES))
_QUOTED_PATH = rf'"((?:[^"]|"")+?(?:{_MEDIA_SUFFIX}))"'
_BARE_PATH = rf'((?:[^"\t,;]|, )+?(?:{_MEDIA_SUFFIX}))'
_PATH_AND_REST = re.compile(rf"(?:{_QUOTED_PATH}|{_BARE_PATH})(?:\s*?([,;|\t ])\s*(.*))?", re.IGNORECASE)
_CLASS_NUMBERS = re.compile(r"\d+( +\d+)+")
_SEVERAL_CELLS = re.compile(r"[,;\t]|^[-\d.:]+ +[-\d.:]+( |$)")


class MissingColumn(DataError):
    """A table has none of the columns by which its rows are known."""


def read_table(path: Path, key_columns: tuple[str, ...]) -> pa.Table:
    """Read a table that has one of `key_columns`. Text is stripped, blank cells are null, blank rows dropped."""
    suffix = path.suffix.lower()
    try:
        if suffix in JSON_SUFFIXES:
            table, numbers = _read_json_lines(path)
        elif suffix not in CSV_SUFFIXES:
            table = pyarrow.parquet.read_table(path)
            numbers = np.arange(1, len(table) + 1)
        elif "video" in key_columns and _lists_paths(path):
            table, numbers = _read_paths_and_labels(path)
        else:
            table, numbers = _read_csv(path, key_columns)
        table.validate(full=True)
    except (pa.ArrowException, OSError, UnicodeError, csv.Error) as error:
        advice = "; save it as UTF-8" if "utf8" in str(error).lower().replace("-", "") else ""
        raise DataError(f"{path} cannot be read: {error}{advice}") from error

    columns: dict[str, pa.ChunkedArray] = {}
    for name, column in zip(map(tidy_name, table.column_names), table.columns, strict=True):
        if name in columns:
            raise DataError(f"{path} has two columns named {name}")
        if name:
            columns[name] = _tidy_cells(column)
    if not columns.keys() & key_columns:
        raise MissingColumn(f"{path} has no column named {' or '.join(key_columns[:3])}; it has {', '.join(columns)}")
    filled = np.logical_or.reduce([pc.is_valid(column).to_numpy() for column in columns.values()])
    table = pa.table(columns | {ROW: numbers})
    return table if filled.all() else table.filter(filled)


def tidy_name(name: str) -> str:
    return name.strip().strip('"').lower()


def _tidy_cells(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if not (pa.types.is_string(column.type) or pa.types.is_large_string(column.type)):
        return column
    column = pc.utf8_trim_whitespace(column)
    is_blank = pc.equal(column, "")
    return pc.if_else(is_blank, None, column) if pc.any(is_blank).as_py() else column


def _filled_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each with its number, from 1."""
    with path.open(encoding="utf-8-sig") as file:
        yield from ((number, line.strip()) for number, line in enumerate(file, 1) if not line.isspace())


def _lists_paths(path: Path) -> bool:
    """Whether it has no header, and each line is PATH LABEL, as VideoMAE and SlowFast have it."""
    lines = [line[:4096] for _, line in itertools.islice(_filled_lines(path), 2)]
    return bool(lines) and all(map(_PATH_AND_REST.fullmatch, lines))


def _read_paths_and_labels(path: Path) -> tuple[pa.Table, np.ndarray]:
    lines = {number: line for number, line in _filled_lines(path) if line.strip(",;")}
    found = [_PATH_AND_REST.fullmatch(line[:4096]) for line in lines.values()]
    rests = [parts[4] for parts in found if parts and parts[4]]
    # mmaction2 lists any number of classes. The same number in every row could be times or counts of frames.
    lists_classes = (
        all(re.fullmatch(r"[\d ]*", rest) for rest in rests) and len({len(rest.split()) for rest in rests}) > 1
    )
    videos = []
    labels = []
    for (number, line), parts in zip(lines.items(), found, strict=True):
        label = parts and _one_cell(parts[4] or "", parts[3] or ",", lists_classes)
        if parts is None or label is None:
            raise DataError(
                f"{path}, row {number}: {line[:200]!r} is not a video's path and one label. Put quotes around a label "
                "that has a comma, and | between several; for other columns, add a header such as video,start,end,label"
            )
        videos.append(parts[2] or parts[1].replace('""', '"'))
        labels.append(label or None)
    return pa.table({"video": videos} | ({"label": labels} if any(labels) else {})), np.array(list(lines))


def _one_cell(rest: str, delimiter: str, lists_classes: bool) -> str | None:
    """Read what follows a path by CSV's rules. None if it is more than one cell."""
    if lists_classes and _CLASS_NUMBERS.fullmatch(rest):
        return "|".join(rest.split())
    rest = rest.strip(",;\t ")  # a spreadsheet adds empty cells
    if quoted := re.fullmatch(r'"((?:[^"]|"")*)"', rest):
        return quoted[1].replace('""', '"')
    is_several = _SEVERAL_CELLS.search(rest) if delimiter in " ," else delimiter in rest
    return None if is_several or rest.startswith('"') else rest


def _read_json_lines(path: Path) -> tuple[pa.Table, np.ndarray]:
    try:
        table = pyarrow.json.read_json(path)
    except pa.ArrowInvalid:  # it takes one type for a column, and does not say which line is wrong
        return _read_mixed_json_lines(path)
    numbers = np.fromiter((number for number, _ in _filled_lines(path)), np.int64)
    return table, numbers if len(numbers) == len(table) else np.arange(1, len(table) + 1)


def _read_mixed_json_lines(path: Path) -> tuple[pa.Table, np.ndarray]:
    rows = {}
    for number, line in _filled_lines(path):
        try:
            rows[number] = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg} at character {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise DataError(f"{path}, line {number}: it is not JSON ({cause}): {line[:200]!r}") from error
        if not isinstance(rows[number], dict):
            raise DataError(f'{path}, line {number}: each line must be one object, such as {{"video": "a.mp4"}}')
    names = dict.fromkeys(name for row in rows.values() for name in row)
    table = pa.table({name: as_column([row.get(name) for row in rows.values()]) for name in names})
    return table, np.fromiter(rows, np.int64)


def as_column(cells: list[Any]) -> pa.Array:
    """Make a column of Python values. Those of several types become text, as they would be in a CSV file."""
    cells = [None if isinstance(cell, float) and math.isnan(cell) else cell for cell in cells]
    if len({type(cell) for cell in cells if cell is not None}) == 1:
        with contextlib.suppress(pa.ArrowException, OverflowError):
            return pa.array(cells)
    return pa.array([cell if isinstance(cell, str | None) else json.dumps(cell) for cell in cells], pa.string())


def _find_header(path: Path, key_columns: tuple[str, ...]) -> tuple[int, str, list[str]]:
    """The header's line, delimiter and names: the widest row, near the top, that names a key column."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = list(itertools.islice(iter(lambda: file.readline(2**20), ""), HEADER_ROWS))
    found = [
        (number, delimiter, names)
        for number, line in enumerate(lines)
        for delimiter in ",;\t|"
        for names in csv.reader([line], delimiter=delimiter)
        if set(map(tidy_name, names)) & set(key_columns)
    ]
    if not found:
        wanted = " or ".join(key_columns[:3])
        raise MissingColumn(f"{path} has no column named {wanted} in its first {HEADER_ROWS} rows")
    return max(found, key=lambda header: sum(map(bool, header[2])))


def _check_quotes(path: Path, header: int, delimiter: str) -> None:
    """Arrow lets a quote that is never closed swallow the rows after it."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows_read = header
        try:
            for _row in csv.reader(itertools.islice(file, header, None), delimiter=delimiter, strict=True):
                rows_read += 1
        except csv.Error as error:
            raise DataError(
                f"{path}, row {rows_read + 1}: a quote is not closed where its cell ends ({error})"
            ) from error


def _read_csv(path: Path, key_columns: tuple[str, ...]) -> tuple[pa.Table, np.ndarray]:
    header, delimiter, names = _find_header(path, key_columns)
    uneven = []

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        uneven.append(row)
        return "skip"

    table = pyarrow.csv.read_csv(
        path,
        # One thread, as only then does Arrow know the number of a row that it rejects.
        pyarrow.csv.ReadOptions(skip_rows=header + 1, column_names=names, use_threads=False),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=set_aside
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    if uneven or any(pc.any(pc.match_substring(column, "\n")).as_py() for column in table.columns):
        _check_quotes(path, header, delimiter)
    for row in uneven:
        if row.text.strip(f"{delimiter} \t"):
            cells = f"{row.actual_columns} cells where the header has {row.expected_columns}"
            raise DataError(f"{path}, row {row.number}: it has {cells}: {row.text[:200]!r}")
    numbers = header + 2 + np.arange(len(table) + len(uneven))
    return table, np.delete(numbers, [row.number - header - 2 for row in uneven])
