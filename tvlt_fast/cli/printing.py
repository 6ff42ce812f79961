"""Results go to standard output; progress and messages go to standard error."""

import json
import logging
import sys
from collections.abc import Iterable
from typing import Any

import click
from rich import progress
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
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def print_table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for name in header:
        table.add_column(printable(name), overflow="fold")
    for row in rows:
        table.add_row(*(f"{cell:.4g}" if isinstance(cell, float) else printable(str(cell)) for cell in row))
    out.print(table)


def print_results(rows: list[dict[str, Any]], skipped: list[tuple[str, str]], as_json: bool) -> None:
    warn_skipped(skipped)
    if as_json:
        click.echo(json.dumps([json_safe(row) for row in rows]))
    elif rows:
        columns = dict.fromkeys(name for row in rows for name in row)
        print_table(columns, (["" if row.get(name) is None else row[name] for name in columns] for row in rows))


def progress_bar() -> progress.Progress:
    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    text = progress.TextColumn("{task.description}", markup=False)
    return progress.Progress(
        *columns, text, console=messages, disable=not messages.is_terminal, speed_estimate_period=600
    )
