"""The flags, and the checks on them, that the commands which use trained weights share."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import click

import tvlt_kernels as ops

from ..inference.rows import Progress
from .options import given
from .printing import progress_bar

overwrite_option = click.option("--overwrite", is_flag=True, help="replace an output file that exists")
windows_option = click.option("--windows", is_flag=True, help="give a row for each window, with its start and end")


def window_options(command: Any) -> Any:
    stride = click.option(
        "--stride", type=float, metavar="SECONDS", help="from one window's start to the next; by default a window"
    )
    length = click.option(
        "--window-seconds", type=float, metavar="SECONDS", help="a window's length; by default the run's"
    )
    return length(stride(command))


def overrides_of(flags: dict[str, Any]) -> dict[str, Any]:
    """Collect the flags that were given, under the names that the Python functions use."""
    overrides = given(flags)
    seconds = overrides.pop("window_seconds", None)
    if seconds is not None:
        if not 0.01 <= seconds < math.inf:
            raise click.BadParameter(f"must be 0.01 or more, not {seconds}", param_hint="--window-seconds")
        overrides["window_samples"] = round(seconds * ops.SAMPLE_RATE)
    return overrides


@contextlib.contextmanager
def showing_progress() -> Iterator[Progress]:
    """Show a progress bar on a terminal, until the work is done."""
    bar = progress_bar()
    bar.live.transient = True
    task = bar.add_task("windows", total=None)
    with bar:
        yield lambda done, remaining: bar.update(task, completed=done, total=done + remaining)
