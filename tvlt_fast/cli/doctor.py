import dataclasses
import importlib.metadata
import importlib.util
import json
import platform

import click
import torch

from tvlt_kernels.backend.survey import survey
from tvlt_kernels.backend.trial import Choice
from tvlt_kernels.device_code.log_mel import EXTENSION

from ..ranks import pick_device
from .options import json_option
from .printing import print_table

PACKAGES = ("tvlt-fast", "torch", "triton", "av", "auditok")

dtype_option = click.option("--dtype", type=click.Choice(["bfloat16", "float16"]), default="bfloat16")


@click.command("doctor")
@dtype_option
@json_option
def command(dtype: str, as_json: bool) -> None:
    """Print the versions and each op's back end. On a GPU, check every kernel against its reference."""
    device = pick_device()
    choices = dict(survey(device, getattr(torch, dtype)))
    if as_json:
        ops = {name: dataclasses.asdict(choice) for name, choice in choices.items()}
        click.echo(json.dumps({"versions": versions(device), "ops": ops}))
    else:
        print_table(["component", "version"], versions(device).items())
        click.echo()
        print_choices(choices)
    if faulty := [name for name, choice in choices.items() if choice.faulty]:
        raise click.ClickException(f"these kernels failed their check, so PyTorch runs instead: {', '.join(faulty)}")


def print_choices(choices: dict[str, Choice]) -> None:
    def check(choice: Choice) -> str:
        return "FAILED" if choice.faulty else "not run" if choice.error_share is None else "passed"

    rows = ((name, choice.route, check(choice), choice.reason) for name, choice in choices.items())
    print_table(["op", "back end", "kernel check", "why"], rows)


def versions(device: torch.device) -> dict[str, str]:
    installed = {each.name.lower(): each.version for each in importlib.metadata.distributions() if each.name}
    found = {"python": platform.python_version()} | {name: installed.get(name, "not installed") for name in PACKAGES}
    found["CUDA extension"] = "built" if importlib.util.find_spec(EXTENSION) else "not built"
    if device.type != "cuda":
        return found | {"device": "CPU (torch sees no GPU)"}
    card = torch.cuda.get_device_properties(device)
    return found | {"device": f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB"}
