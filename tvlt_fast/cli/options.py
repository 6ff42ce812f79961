"""Flags made from recipe fields."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import click

from ..batch import ClipSettings
from ..models.catalogue import MODELS
from ..ranks import usable_cores
from ..recipes.presets import RECIPES, SIZED_FIELDS
from ..recipes.recipe import Recipe, fields_of
from ..recipes.registry import BUILT_IN_MODELS
from ..recipes.training_settings import SUBJECTS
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


class _FieldOption(click.Option):
    pass


class RecipeCommand(click.Command):
    """Its help shows the fields of the RECIPE on the command line, in groups, each with the recipe's value."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["recipe"] = self.make_parser(ctx).parse_args(list(args))[0].get("recipe")  # before --help ends it
        return super().parse_args(ctx, args)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        params = self.get_params(ctx)
        records = [param.get_help_record(ctx) for param in params if type(param) is click.Option]
        with formatter.section("Options"):
            formatter.write_dl([record for record in records if record])
        if not isinstance(ctx.meta.get("recipe"), str):
            with formatter.section("Recipes"):
                formatter.write_text(", ".join(name for name in RECIPES if not name.endswith("-tiny")))
                formatter.write_paragraph()
                formatter.write_text(f"Each has a -tiny version. `{ctx.command_path} RECIPE --help` lists its fields.")
            return
        recipe = Recipe.load(ctx.meta["recipe"])
        flags = {param.name: param.get_help_record(ctx) for param in params}
        groups: dict[Any, Any] = {subject.__doc__: subject for subject in SUBJECTS}
        groups["Clips"] = ClipSettings
        groups[f"Task ({recipe.task_name})"] = type(recipe.task)
        groups[f"Model ({recipe.model_name})"] = MODELS[recipe.model_name].config_class
        for title, section in groups.items():
            rows = []
            for field in dataclasses.fields(section):
                flag = (flags[field.name] or [""])[0]
                rows.append((flag, f"{field.metadata['help']}  [{_shown_value(recipe, field)}]"))
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


def _shown_value(recipe: Recipe, field: dataclasses.Field) -> str:
    values = recipe.fields()
    if field.name not in values and recipe.training.init:
        return "as in the starting weights"
    value = values.get(field.name, field.default)
    if recipe.training.max_epochs and field.name in SIZED_FIELDS and field.name not in recipe.given:
        return f"by the data, at most {value}"
    return str(value) or "none"


def recipe_options(*names: str) -> Callable[[Any], Any]:
    """Add a flag for each named recipe field, or for all. One that is not given is None."""
    fields: dict[str, dataclasses.Field] = {}
    choices: dict[str, list[str]] = collections.defaultdict(list)  # of all tasks; the chosen one then checks its own
    for task_name, task in TASKS.items():
        for model in (*task.models, *(MODELS.keys() - BUILT_IN_MODELS)):
            for name, field in fields_of(task_name, model).items():
                fields.setdefault(name, field)
                choices[name] += [choice for choice in field.metadata["choices"] if choice not in choices[name]]

    def add(command: Any) -> Any:
        for name in reversed(names or list(fields)):
            field = fields[name]
            flag = name.replace("_", "-")
            kind = click.Choice(choices[name]) if choices[name] else type(field.default)
            declaration = f"--{flag}/--no-{flag}" if kind is bool else f"--{flag}"
            command = click.option(
                declaration, name, cls=_FieldOption, type=kind, default=None, help=field.metadata["help"]
            )(command)
        return command

    return add


def inference_options(command: Any) -> Any:
    """Add the flags that say how trained weights are run."""
    command = recipe_options("micro_batch", "precision", "device", "workers", "modality", "merge_threshold")(command)
    fast_help = "int8 on a CPU, and merged patches: several times faster, with nearly the same answers"
    command = click.option("--fast", is_flag=True, default=None, help=fast_help)(command)
    return click.option("--recipe", help="the task and clips of weights that do not say, such as released ones")(
        command
    )


def given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}
