import sys
from pathlib import Path
from typing import Any

import click
import PIL.Image
from rich.console import Group
from rich.live import Live
from rich.text import Text

from .. import outputs, torchrun
from ..recipes.recipe import Recipe
from ..training.launch import Outcome, run_recipe
from ..training.loop import Stopped
from ..training.verdict import describe
from .options import RecipeCommand, data_option, given, recipe_options
from .printing import messages, printable, progress_bar


@click.command("train", cls=RecipeCommand)
@click.argument("recipe")
@data_option
@click.option("--out", "run", required=True, metavar="RUN", help="the run's folder")
@click.option("--accept-changed-data", is_flag=True, help="resume even though readable training rows have changed")
@recipe_options()
def command(recipe: str, data: str, run: str, accept_changed_data: bool, **flags: Any) -> None:
    """Train RECIPE, a name or a TOML file; flags override its fields. Repeat the command to resume a run."""
    chosen = Recipe.load(recipe, **given(flags))
    bar = progress_bar()
    line = bar.add_task("")
    display = Live(bar, console=messages, transient=True)

    def report(row: dict[str, Any]) -> None:
        if messages.is_terminal:
            display.start()
        bar.update(line, completed=row["step"], total=row["steps"])
        if "loss" not in row:
            return
        scores = describe(row, row["metric"], row["chance"])
        status = f"{scores}  grad norm {row['grad_norm']:.2f}  {row['clips_per_s']:.1f} clips/s"
        display.update(Group(bar, Text(status)))  # on two lines, as one would not fit 80 columns
        if "validation_loss" in row:
            values = {name.removeprefix("validation_"): row[name] for name in row if name.startswith("validation_")}
            status += f"  validation {describe(values, row['metric'], row['validation_chance'])}"
        if not messages.is_terminal or "validation_loss" in row:
            messages.print(f"step {row['step']}/{row['steps']}  {status}", soft_wrap=True)

    try:
        try:
            outcome = run_recipe(chosen, data, Path(run).expanduser(), report, accept_changed_data)
        finally:
            display.stop()
    except Stopped as stop:
        messages.print(f"Stopped by {stop.signal.name} at step {stop.step}; the same command resumes.", soft_wrap=True)
        sys.exit(128 + stop.signal)
    if torchrun.is_main():
        _draw_pictures(outcome)


def _draw_pictures(outcome: Outcome) -> None:
    """Put pictures of the final weights' results in the run's folder, each named after the last step."""
    scores = outcome.scores
    if scores is None:
        return
    for name in [*scores.pictures, *["confusion"] * (scores.confusion is not None)]:
        path = outcome.run / f"{name}-{outcome.step}.png"
        if path.exists():
            continue
        if name in scores.pictures:
            with outputs.writing(path, overwrite=False) as file:
                PIL.Image.fromarray(scores.pictures[name].permute(1, 2, 0).cpu().numpy()).save(file, "PNG")
        else:
            from ..inference.pictures import draw_confusion, save_figure  # matplotlib is slow to import

            save_figure(draw_confusion(scores), path, overwrite=False)
        messages.print(printable(f"See {path}"), soft_wrap=True)
