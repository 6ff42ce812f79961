"""The command line: argument parsing and printing, nothing else."""

import atexit
import gc
import importlib
import io
import logging
import sys
from typing import Any

import click

from .. import torchrun
from ..errors import TvltError
from .printing import ConsoleHandler, printable

# Each is imported only when it is asked for, so that `doctor` needs no media library and --help no torch.
COMMANDS = {
    "train": "Train a recipe, or resume a run.",
    "eval": "Score a run on held-out data.",
    "predict": "Answer for new files.",
    "index": "Index a collection of videos, for quick searches.",
    "search": "Find the moments that match a sound, a text or a picture.",
    "embed": "Write each file's embedding.",
    "reconstruct": "Draw a clip, its masked version and its reconstruction.",
    "export": "Write weights in the authors' or Hugging Face's format.",
    "check": "List the missing and bad files of a source.",
    "prepare": "Decode a source once, into shards.",
    "doctor": "Show the versions, and check every kernel on this GPU.",
    "tune": "Find this GPU's fastest tiles and micro-batch.",
}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        return importlib.import_module(f".{name}", __name__).command if name in COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except TvltError as error:
            raise click.ClickException(printable(str(error))) from error
        except click.ClickException as error:
            error.message = printable(error.message)  # type: ignore[misc]
            raise
        except BrokenPipeError:  # which click ends quietly on
            raise
        except OSError as error:
            raise click.ClickException(printable(str(error))) from error
        except MemoryError as error:
            raise click.ClickException("the host's memory ran out") from error


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="tvlt-fast")
def main() -> None:
    """Train and run TVLT on fused kernels."""
    atexit.register(gc.freeze)  # or Python spends most of a second collecting torch's objects as it exits
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name need not fit the terminal's encoding
    for name in ("tvlt_fast", "tvlt_kernels"):
        logger = logging.getLogger(name)
        logger.setLevel(logging.INFO if torchrun.is_main() else logging.ERROR)
        logger.handlers = [ConsoleHandler()]
        logger.propagate = False
