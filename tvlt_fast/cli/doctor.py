import dataclasses
import importlib.metadata
import importlib.util
import json
import platform
from collections.abc import Iterable

import click
import torch

from tvlt_kernels import Choice, Op, Score, has_cuda_extension, survey

from ..ranks import pick_device
from .options import json_option
from .printing import print_table

PACKAGES = ("tvlt-fast", "torch", "triton", "av", "auditok")

dtype_option = click.option("--dtype", type=click.Choice(["bfloat16", "float16"]), default="bfloat16")


@click.command("doctor")
@dtype_option
@json_option
def command(dtype: str, as_json: bool) -> None:
    """Print the versions and each op's back end. On a GPU, check every back end against its reference, and time it."""
    device = pick_device()
    outcomes = list(survey(device, getattr(torch, dtype)))
    if as_json:
        ops = {label: dataclasses.asdict(choice) for label, _op, choice in outcomes}
        click.echo(json.dumps({"versions": versions(device), "ops": ops}))
    else:
        print_table(["component", "version"], versions(device).items())
        click.echo()
        print_choices(outcomes)
    faulty = [
        f"{label} ({name})"
        for label, op, choice in outcomes
        for name, score in choice.scores.items()
        if score.fault and op.backend(name).route == "kernel"
    ]
    if faulty:
        raise click.ClickException(f"these kernels failed their check, and are not used: {', '.join(faulty)}")


def print_choices(outcomes: Iterable[tuple[str, Op, Choice]]) -> None:
    """A row for each op's winner, and under it one for each other back end."""
    rows = []
    for label, _op, choice in outcomes:
        winner = choice.scores.get(choice.backend, Score())
        rows.append((label, choice.backend, _check(winner), winner.milliseconds or "", choice.reason))
        for name, score in choice.scores.items():
            if name != choice.backend:
                rows.append(("", name, _check(score), score.milliseconds or "", score.refusal or score.fault or ""))
    print_table(["op", "back end", "check", "ms", "why"], rows)


def _check(score: Score) -> str:
    return "FAILED" if score.fault else "not run" if score.error_share is None else "passed"


def versions(device: torch.device) -> dict[str, str]:
    installed = {each.name.lower(): each.version for each in importlib.metadata.distributions() if each.name}
    found = {"python": platform.python_version()} | {name: installed.get(name, "not installed") for name in PACKAGES}
    found["CUDA extension"] = "built" if has_cuda_extension() else "not built"
    if device.type != "cuda":
        return found | {"device": "CPU (torch sees no GPU)"}
    card = torch.cuda.get_device_properties(device)
    return found | {"device": f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB"}
