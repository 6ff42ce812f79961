import dataclasses
import importlib.metadata
import importlib.util
import json
import platform
from collections.abc import Iterable
from typing import Any

import click
import torch

from tvlt_kernels import Choice, Op, Score, has_cpu_extension, has_cuda_extension, int8_obstacle, survey

from .. import outputs
from ..ranks import pick_device
from ..recipes.runtime import compute_dtype
from .options import json_option
from .printing import messages, print_table

PACKAGES = ("tvlt-fast", "torch", "triton", "av", "auditok")

dtype_option = click.option(
    "--dtype", type=click.Choice(["bfloat16", "float16"]), help="by default, the one that this GPU trains in"
)


@click.command("doctor")
@dtype_option
@click.option("--benchmark", is_flag=True, help="also time a pretraining step beside compiled PyTorch, and save it all")
@click.option("--out", default="tvlt-fast-benchmark.json", show_default=True, metavar="FILE", help="for --benchmark")
@click.option("--overwrite", is_flag=True, help="replace that file if it exists")
@json_option
def command(dtype: str | None, benchmark: bool, out: str, overwrite: bool, as_json: bool) -> None:
    """Print the versions and each op's back end. On a GPU, check every back end against its reference, and time it."""
    device = pick_device()
    if benchmark and compute_dtype("auto", device) != torch.bfloat16:
        raise click.ClickException("--benchmark needs an NVIDIA GPU of sm_80 or later")
    path = outputs.check_output(out, (".json",), overwrite) if benchmark else None
    outcomes = run_trials(device, dtype)
    ops = {label: dataclasses.asdict(choice) for label, _op, choice in outcomes}
    report: dict[str, Any] = {"versions": versions(device), "ops": ops}
    if not as_json:
        print_table(["component", "version"], report["versions"].items())
        click.echo()
        print_choices(outcomes)
    if path:
        raise_if_cut_short(outcomes)  # a GPU that is in use would give wrong times
        report["step"] = _time_step(device)
        with outputs.writing(path, overwrite) as file:
            file.write(json.dumps(report, indent=1).encode())
        messages.print(f"Wrote {path}. Attach it to an issue, to help us tune for this GPU.", soft_wrap=True)
    if as_json:
        click.echo(json.dumps(report))
    _raise_if_faulty(outcomes)
    raise_if_cut_short(outcomes)


def _time_step(device: torch.device) -> dict[str, Any]:
    from ..benchmark.comparison import Comparison, batch_that_fits  # these import the trainer and torch's compiler
    from ..benchmark.workload import Workload
    from ..benchmark.yardstick import Yardstick

    workload = Workload(batch_that_fits(device))
    messages.print(f"Timing a pretraining step of {workload.batch} clips. Compiling the peers takes a few minutes.")
    comparison = Comparison(workload, device, messages.print)
    comparison.time_peers(Yardstick(attention=name) for name in ("cudnn", "flash"))
    return comparison.summary()


def run_trials(device: torch.device, dtype: str | None, tune: bool = False) -> list[tuple[str, Op, Choice]]:
    default = compute_dtype("auto" if device.type == "cuda" else "bf16", device)
    return list(survey(device, getattr(torch, dtype) if dtype else default, tune))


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
    found["CPU extension"] = "built" if has_cpu_extension() else "not built"
    found["int8 on this CPU"] = int8_obstacle() or "available"
    if device.type != "cuda":
        return found | {"device": "CPU (torch sees no GPU)"}
    gpu = torch.cuda.get_device_properties(device)
    return found | {"device": f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"}
