import dataclasses
from typing import Any

import click

from ..ranks import pick_device
from ..recipes.recipe import Recipe
from ..training import micro_batch
from ..training.synthetic import labelled_rows
from .doctor import dtype_option, print_choices, raise_if_cut_short, run_trials
from .options import RecipeCommand, given, recipe_options
from .printing import print_table


@click.command("tune", cls=RecipeCommand)
@click.argument("recipe", default="pretrain")
@dtype_option
@recipe_options()
def command(recipe: str, dtype: str | None, **flags: Any) -> None:
    """Time every candidate tile on this GPU, then find RECIPE's best micro-batch. Later runs use both."""
    chosen, device = Recipe.load(recipe, **given(flags)), pick_device()
    if device.type != "cuda":
        raise click.ClickException("there is nothing to tune: torch sees no GPU")
    outcomes = run_trials(device, dtype, tune=True)
    print_choices(outcomes)
    raise_if_cut_short(outcomes)
    task = chosen.build_task(rows := labelled_rows())
    timings = list(micro_batch.time_sizes(chosen, task, device, rows[0]))
    if not timings:
        raise click.ClickException("not even one clip fits on this GPU; try --recompute or fewer --num-frames")
    print_table(["micro-batch", "clips/s", "peak GiB"], map(dataclasses.astuple, timings))
    click.echo(f"{recipe} will use micro-batch {micro_batch.remember_best(timings, chosen, task, device)} on this GPU.")
