"""Reads which part of its file a row is about, under the column names and in the forms that people use."""

import dataclasses
import logging
import re
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from ...errors import DataError

if TYPE_CHECKING:
    from .manifest import Manifest

ROLES = dict.fromkeys(("start", "begin", "onset"), "start") | dict.fromkeys(("end", "stop", "finish"), "end")
ROLES |= {"duration": "duration", "dur": "duration", "offset": "offset"}
SECONDS_IN = dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1.0)
SECONDS_IN |= dict.fromkeys(("ms", "msec", "millis", "milliseconds"), 1e-3)
_NAME = re.compile(
    rf"(?:clip|segment|seg|event|action)?(?:t|time|timestamp|(frame))?({'|'.join(ROLES)})"
    rf"(?:time|timestamp|ts)?(?:in)?({'|'.join(SECONDS_IN)}|frames?(?:idx|index)?)"
)
_CUT_OUT = r"_\d{6}_\d{6}\.\w+$"  # how Kinetics names a clip that is cut already
_PAIRS = (("start", "end"), ("start", "stop"), ("begin", "end"), ("from", "to"), ("t0", "t1"))
_TIME = r"^(?:(?:(?P<hours>\d+):)?(?P<minutes>\d+):)?(?P<seconds>\d+(?:[.,]\d*)?|[.,]\d+)$"
_DATE = r"^\d{4}-\d\d-\d\d"

logger = logging.getLogger("tvlt_fast")


@dataclasses.dataclass(frozen=True)
class TimeColumn:
    name: str
    unit: float | None  # in seconds; None for frames


def with_start_and_end(rows: "Manifest", files: pa.ChunkedArray) -> pa.Table:
    """Turn columns such as start_time or duration into start and end. `files` has each row's main file."""
    found = _find_time_columns(rows.name, rows.table, files)
    times = {
        role: pc.multiply(seconds_in(rows, column.name), column.unit)
        for role, column in found.items()
        if column.name not in ("start", "end")
    }
    table = rows.table.drop_columns([found[role].name for role in times])
    if "duration" in times:
        rows.refuse_rows(pc.equal(times["duration"], 0), found["duration"].name, "must be more than 0")
        start = times["start"] if "start" in times else seconds_in(rows, "start")
        times["end"] = pc.add(pc.fill_null(start, 0.0), times.pop("duration"))
    for role, seconds in times.items():
        table = table.append_column(role, seconds)
    return table


def seconds_in(rows: "Manifest", column: str) -> pa.ChunkedArray:
    try:
        is_number = not pa.types.is_temporal(rows.table[column].type)
        seconds = rows.table[column].cast(pa.float64()) if is_number else _parse_times(rows, column)
    except pa.ArrowException:
        seconds = _parse_times(rows, column)
    seconds = pc.if_else(pc.is_nan(seconds), None, seconds)  # how pandas writes an empty cell
    rows.refuse_rows(pc.or_(pc.less(seconds, 0), pc.is_inf(seconds)), column, "must be 0 or more seconds")
    return seconds


def _parse_times(rows: "Manifest", column: str) -> pa.ChunkedArray:
    """Read seconds with a decimal comma, and [hours:]minutes:seconds."""
    if pa.types.is_duration(rows.table[column].type):
        return pc.divide(
            rows.table[column].cast(pa.duration("ns")).cast(pa.int64()).cast(pa.float64(), safe=False), 1e9
        )
    cells = rows.text(column)
    parts = pc.extract_regex(cells, _TIME)
    over_59 = pc.match_substring_regex(cells, r":(?:[6-9]\d|\d{3})")
    unread = pc.and_(pc.is_valid(cells), pc.or_kleene(pc.is_null(parts), over_59))
    rows.refuse_rows(unread, column, "is not a time; write seconds, such as 62.5, or 00:01:02.5")
    # 1,234 is a little over one second only where other cells show that the comma is a decimal one.
    grouped = pc.match_substring_regex(cells, r"^[1-9]\d{0,2},\d{3}$")
    if not pc.any(pc.and_not(pc.match_substring(cells, ","), grouped)).as_py():
        rows.refuse_rows(grouped, column, "could be thousands or a decimal; write it with a point or no comma")
    hours, minutes, seconds = (
        pc.utf8_lpad(pc.replace_substring(pc.struct_field(parts, part), ",", "."), 1, "0").cast(pa.float64())
        for part in ("hours", "minutes", "seconds")
    )
    return pc.add(pc.multiply(pc.add(pc.multiply(hours, 60), minutes), 60), seconds)


def _find_time_columns(source: str, table: pa.Table, videos: pa.ChunkedArray) -> dict[str, TimeColumn]:
    """Find the columns for start, and end or else duration. Those named `start` and `end` come first."""
    found = {role: [TimeColumn(role, 1.0)] for role in ("start", "end") if role in table.column_names}
    others = {} if len(found) == 2 else _candidates(table)
    unknown = None if found or others else _unknown_start(table)
    if (others or unknown) and not pc.all(pc.match_substring_regex(videos, _CUT_OUT)).as_py():
        found = others | found
        if unknown:
            _warn_unread(source, unknown)
    if offsets := found.pop("offset", None):  # the end beside an onset, and the start beside a duration
        if "start" in found and found["start"][0].name.startswith("onset"):
            found.setdefault("end", offsets)
        elif "duration" in found:
            found.setdefault("start", offsets)
        else:
            _warn_unread(source, offsets[0].name)
    if "end" in found:
        found.pop("duration", None)
    elif "duration" in found and "start" not in found:  # as a rule, the length of the whole file
        _warn_unread(source, found.pop("duration")[0].name)
    chosen = {role: _only_one(source, role, columns) for role, columns in found.items()}
    for role, column in chosen.items():
        if column.name not in ("start", "end"):
            logger.info("%s: reading column %s as each row's %s within its file", source, column.name, role)
    return chosen


def _candidates(table: pa.Table) -> dict[str, list[TimeColumn]]:
    found: dict[str, list[TimeColumn]] = {}
    for name in table.column_names:
        parts = _NAME.fullmatch(re.sub(r"[\W_]", "", name))
        if parts and not _holds_dates(table[name]):
            counts_frames, word, unit = parts.groups()
            found.setdefault(ROLES[word], []).append(TimeColumn(name, None if counts_frames else SECONDS_IN.get(unit)))
    return found


def _unknown_start(table: pa.Table) -> str | None:
    """The first of two columns that look like a span of the row's own file, such as start_min and end_min."""
    names = table.column_names
    for name in names:
        is_paired = any(first in name and name.replace(first, last) in names for first, last in _PAIRS)
        if is_paired and not name.startswith("source") and not _holds_dates(table[name]):
            return name
    return None


def _holds_dates(column: pa.ChunkedArray) -> bool:
    """When something was recorded, not where it is in the file."""
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        return bool(pc.any(pc.match_substring_regex(column, _DATE)).as_py())
    return pa.types.is_timestamp(column.type) or pa.types.is_date(column.type)


def _only_one(source: str, role: str, columns: list[TimeColumn]) -> TimeColumn:
    timed = [column for column in columns if column.unit]
    if not timed:
        raise DataError(
            f"{source}: column {columns[0].name} counts frames; give seconds in columns named start and end, "
            "or remove it if the files are cut already"
        )
    if len(timed) > 1:
        names = " and ".join(column.name for column in timed)
        raise DataError(f"{source}: columns {names} could each be a row's {role}; keep one, or add start and end")
    return timed[0]


def _warn_unread(source: str, name: str) -> None:
    logger.warning("%s: column %s is not read; to use a part of each video, give start and end", source, name)
