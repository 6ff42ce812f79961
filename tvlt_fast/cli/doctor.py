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

dtype_option = click.option(
    "--dtype", type=click.Choice(["bfloat16", "float16"]), help="By default, what this GPU trains in."
)


@click.command("doctor")
@dtype_option
@json_option
def command(dtype: str | None, as_json: bool) -> None:
    """Print the versions and each op's back end. On a GPU, check every back end against its reference, and time it."""
    device = pick_device()
    outcomes = run_trials(device, dtype)
    if as_json:
        ops = {label: dataclasses.asdict(choice) for label, _op, choice in outcomes}
        click.echo(json.dumps({"versions": versions(device), "ops": ops}))
    else:
        print_table(["component", "version"], versions(device).items())
        click.echo()
        print_choices(outcomes)
    _raise_if_faulty(outcomes)
    raise_if_cut_short(outcomes)


def run_trials(device: torch.device, dtype: str | None, tune: bool = False) -> list[tuple[str, Op, Choice]]:
    has_bf16 = device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    return list(survey(device, getattr(torch, dtype or ("bfloat16" if has_bf16 else "float16")), tune))


def _raise_if_faulty(outcomes: list[tuple[str, Op, Choice]]) -> None:
    faulty = [
        f"{label} ({name})"
        for label, op, choice in outcomes
        for name, score in choice.scores.items()
        if score.fault and op.backend(name).route == "kernel"
    ]
    if faulty:
        raise click.ClickException(f"these kernels failed their check, and are not used: {', '.join(faulty)}")


def raise_if_cut_short(outcomes: list[tuple[str, Op, Choice]]) -> None:
    shortfalls = [choice.shortfall for _label, _op, choice in outcomes if choice.shortfall]
    if shortfalls:
        raise click.ClickException(
            f"{len(shortfalls)} trials could not run in full, and were not saved: {shortfalls[0]}. "
            "If another program is using the GPU, run this again once it has ended."
        )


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
