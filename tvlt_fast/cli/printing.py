"""Results go to standard output; progress and messages go to standard error."""

import json
import logging
import sys
from collections.abc import Iterable
from typing import Any

import click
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
    """A file's name may hold control characters, which a terminal would obey."""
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
    if as_json:
        click.echo(json.dumps([json_safe(row) for row in rows]))
    elif rows:
        columns = dict.fromkeys(name for row in rows for name in row)
        _print_aligned([[printable(name), *(_text(_cell(name, row.get(name))) for row in rows)] for name in columns])


def _print_aligned(columns: list[list[str]]) -> None:
    """A line a row, never folded. rich would take half a second for each thousand rows."""
    padded = []
    for column in columns:
        width = max(map(cell_len, column))
        padded.append([set_cell_size(text, width) for text in column])
    click.echo("\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True)))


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
        *columns, text, console=messages, disable=not messages.is_terminal, speed_estimate_period=600
    )
