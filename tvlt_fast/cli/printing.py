"""Results go to standard output; progress and messages go to standard error."""

import json
import logging
import sys
from collections.abc import Iterable
from typing import Any, Self

from rich import progress
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.table import Table

from ..files import json_safe

# No markup: square brackets and colons in a user's file names are text.
out = Console(width=None if sys.stdout.isatty() else 10_000, markup=False, emoji=False, highlight=False)
messages = Console(stderr=True, markup=False, emoji=False, highlight=False)


class ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        messages.print(
            printable(record.getMessage()), style="yellow" if record.levelno > logging.INFO else None, soft_wrap=True
        )


def warn_skipped(skipped: Iterable[tuple[str, str]]) -> None:
    for path, reason in skipped:
        logging.getLogger("tvlt_fast").warning("Skipped %s: %s", path, reason)


def printable(text: str) -> str:
    """Escape control characters, which a file's name may hold and a terminal would obey."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def print_table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for name in header:
        table.add_column(printable(name), overflow="fold")
    for row in rows:
        cells = [_text(cell) for cell in row]
        table.add_row(*cells)
    out.print(table)


def _text(cell: object) -> str:
    return f"{cell:.4g}" if isinstance(cell, float) else printable(str(cell))


def print_results(rows: list[dict[str, Any]], skipped: list[tuple[str, str]], as_json: bool) -> None:
    warn_skipped(skipped)
    with RowPrinter(as_json) as printer:
        printer.print(rows)


class RowPrinter:
    """Prints rows as they come: as a table with a line a row, or as one JSON list with an item a line."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._count = 0
        self._widths: dict[str, int] = {}  # by column; they only grow

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *_error: object) -> None:
        if self._as_json and self._count:
            print_now("]\n")
        elif self._as_json and error_type is None:
            print_now("[]\n")

    def print(self, rows: list[dict[str, Any]]) -> None:
        if rows:
            print_now(self._json_items(rows) if self._as_json else self._table_lines(rows))
            self._count += len(rows)

    def _json_items(self, rows: list[dict[str, Any]]) -> str:
        """Format rows as items of a list. The comma comes first, so that a line is whole before the next is known."""
        numbered = enumerate(rows, self._count)
        return "".join(f"{',' if number else '['}{json.dumps(json_safe(row))}\n" for number, row in numbered)

    def _table_lines(self, rows: list[dict[str, Any]]) -> str:
        """Format rows as aligned lines. rich would take half a second for each thousand."""
        names = dict.fromkeys([*self._widths, *(name for row in rows for name in row)])
        has_new_columns = len(names) > len(self._widths)
        columns = []
        for name in names:
            cells = [printable(name)] * has_new_columns + [_text(_cell(name, row.get(name))) for row in rows]
            self._widths[name] = width = max(self._widths.get(name, 0), *map(cell_len, cells))
            columns.append([set_cell_size(text, width) for text in cells])
        return "".join("  ".join(line).rstrip() + "\n" for line in zip(*columns, strict=True))


def print_now(text: str) -> None:
    """Write whole lines to standard output. While a progress bar shows on the same terminal, they go above it."""
    sys.stdout.write(text)
    sys.stdout.flush()


def _cell(column: str, value: Any) -> object:
    if value is None:
        return ""
    if column in ("start", "end"):
        return f"{value:.2f}"
    if column == "top":
        return ", ".join(f"{entry['label']} {entry['probability']:.2f}" for entry in value)
    return value


def progress_bar() -> progress.Progress:
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    text = progress.TextColumn("{task.description}", markup=False)
    return progress.Progress(
        *columns,
        text,
        console=messages,
        disable=not messages.is_terminal,
        speed_estimate_period=600,
        redirect_stdout=sys.stdout.isatty(),  # or results that are piped would end up on the terminal
    )
