"""CSV, JSON Lines and Parquet as Arrow tables, with tidy column names and each row's number in its file."""

import csv
import itertools
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet

from ..errors import DataError

CSV_SUFFIXES, JSON_SUFFIXES, PARQUET_SUFFIXES = (".csv", ".tsv", ".txt"), (".jsonl", ".ndjson"), (".parquet", ".pq")
SUFFIXES = (*CSV_SUFFIXES, *JSON_SUFFIXES, *PARQUET_SUFFIXES)
ROW = "#row"  # the column of row numbers, as a spreadsheet would show them
HEADER_ROWS = 50  # how far down the header may be


def read_table(path: Path, key_columns: tuple[str, ...]) -> pa.Table:
    """Text is stripped, blank cells are null and blank rows are dropped. One of `key_columns` must be there."""
    suffix, numbers = path.suffix.lower(), None
    try:
        if suffix in CSV_SUFFIXES:
            table, numbers = _read_csv(path, key_columns)
        else:
            table = pyarrow.json.read_json(path) if suffix in JSON_SUFFIXES else pyarrow.parquet.read_table(path)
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
        raise DataError(f"{path} has no column named {' or '.join(key_columns)}; it has {', '.join(columns)}")
    filled = np.logical_or.reduce([pc.is_valid(column).to_numpy() for column in columns.values()])
    table = pa.table(columns | {ROW: np.arange(1, len(table) + 1) if numbers is None else numbers})
    return table if filled.all() else table.filter(filled)


def tidy_name(name: str) -> str:
    return name.strip().strip('"').lower()


def _tidy_cells(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if not (pa.types.is_string(column.type) or pa.types.is_large_string(column.type)):
        return column
    column = pc.utf8_trim_whitespace(column)
    return pc.if_else(pc.equal(column, ""), None, column)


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
        wanted = " or ".join(key_columns)
        raise DataError(f"{path} has no column named {wanted} in its first {HEADER_ROWS} rows")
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
