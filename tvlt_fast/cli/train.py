import sys
from pathlib import Path
from typing import Any

import click

from ..recipes.recipe import Recipe
from ..training.launch import run_recipe
from ..training.loop import Stopped
from .options import RecipeCommand, data_option, given, recipe_options
from .printing import messages, progress_bar


@click.command("train", cls=RecipeCommand)
@click.argument("recipe")
@data_option
@click.option("--out", "run", required=True, metavar="RUN", help="the run's folder")
@click.option("--accept-changed-data", is_flag=True, help="carry on even though good training rows have changed")
@recipe_options()
def command(recipe: str, data: str, run: str, accept_changed_data: bool, **flags: Any) -> None:
    """Train RECIPE, a name or a TOML file; flags override its fields. Repeat the command to carry on with a run."""
    chosen = Recipe.load(recipe, **given(flags))
    bar = progress_bar()
    line = bar.add_task("")
    validation = ""  # the latest

    def report(row: dict[str, Any]) -> None:
        nonlocal validation
        bar.start()
        bar.update(line, completed=row["step"], total=row["steps"])
        if "loss" not in row:
            return
        status = f"{_scores(row)}  grad norm {row['grad_norm']:.2f}  {row['clips_per_s']:.1f} clips/s"
        is_validated = "validation_loss" in row
        if is_validated:
            validation = f"  validation {_scores(row, 'validation_')}"
        bar.update(line, description=status + validation)
        if bar.disable or is_validated:
            messages.print(f"step {row['step']}/{row['steps']}  {status}{validation * is_validated}", soft_wrap=True)

    try:
        try:
            run_recipe(chosen, data, Path(run).expanduser(), report, accept_changed_data)
        finally:
            bar.stop()
    except Stopped as stop:
        message = f"Stopped by {stop.signal.name} at step {stop.step}; the same command carries on."
        messages.print(message, soft_wrap=True)
        sys.exit(128 + stop.signal)


def _scores(row: dict[str, Any], prefix: str = "") -> str:
    """The loss, and the task's own metric if the row has it."""
    names = dict.fromkeys(["loss", row["metric"]])
    return "  ".join(f"{name} {row[prefix + name]:.4f}" for name in names if prefix + name in row)
