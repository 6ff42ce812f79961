import sys
from typing import Any

import click

from ..recipes.presets import RECIPES
from ..recipes.recipe import Recipe
from ..training.launch import train
from .options import data_option, given, recipe_options
from .printing import messages, progress_bar


@click.command("train", epilog=f"Recipes: {', '.join(RECIPES)}")
@click.argument("recipe")
@data_option
@click.option("--out", "run", required=True, metavar="RUN", help="the run's folder")
@click.option("--accept-changed-data", is_flag=True, help="carry on even though good training rows have changed")
@recipe_options()
def command(recipe: str, data: str, run: str, accept_changed_data: bool, **flags: Any) -> None:
    """Train RECIPE, a name or a TOML file; flags override its fields. Repeat the command to carry on with a run."""
    chosen = Recipe.load(recipe, **given(flags))
    steps, bar = chosen.training.steps, progress_bar()
    line = bar.add_task("", total=steps)

    def report(row: dict[str, Any]) -> None:
        bar.start()
        bar.update(line, completed=row["step"])
        if "loss" in row:
            status = f"loss {row['loss']:.4f}  {row['clips_per_s']:.1f} clips/s"
            bar.update(line, description=status)
            if "validation_loss" in row:
                status += f"  validation loss {row['validation_loss']:.4f}"
            if bar.disable or "validation_loss" in row:
                messages.print(f"step {row['step']}/{steps}  {status}", soft_wrap=True)

    try:
        outcome = train(chosen, data, run, report, accept_changed_data)
    finally:
        bar.stop()
    if outcome.stopped_by:
        messages.print(
            f"Stopped by {outcome.stopped_by.name} at step {outcome.step}; the same command carries on.", soft_wrap=True
        )
        sys.exit(128 + outcome.stopped_by)
