"""Flags made from recipe fields."""

from collections.abc import Callable
from typing import Any

import click

from ..ranks import usable_cores
from ..recipes.recipe import fields_of
from ..tasks import TASKS

data_option = click.option(
    "--data",
    required=True,
    metavar="SOURCE",
    help="a folder of videos, a manifest, shards, a dataset's folder, or demo",
)
workers_option = click.option(
    "--workers", type=click.IntRange(0, 1024), default=usable_cores, help="decoding processes; by default one a core"
)
json_option = click.option("--json", "as_json", is_flag=True, help="print JSON")


def recipe_options(*names: str) -> Callable[[Any], Any]:
    """A flag for each named field, or for all. One that is not given is None."""
    every = [fields_of(name, model) for name, task in TASKS.items() for model in task.models]
    fields = {name: next(each[name] for each in every if name in each) for known in every for name in known}

    def add(command: Any) -> Any:
        for name in reversed(names or list(fields)):
            flag, field = name.replace("_", "-"), fields[name]
            kind = click.Choice(field.metadata["choices"]) if field.metadata["choices"] else type(field.default)
            declaration = f"--{flag}/--no-{flag}" if kind is bool else f"--{flag}"
            command = click.option(declaration, name, type=kind, default=None, help=field.metadata["help"])(command)
        return command

    return add


def inference_options(command: Any) -> Any:
    """How trained weights are run."""
    command = recipe_options("micro_batch", "precision", "device", "workers")(command)
    return click.option("--recipe", help="the task and clips of weights that do not say, such as released ones")(
        command
    )


def given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def check_suffix(out: str, suffixes: tuple[str, ...]) -> None:
    if not out.endswith(suffixes):
        raise click.ClickException(f"--out must end in {' or '.join(suffixes)}")
