"""A card's results as Markdown tables, for the terminal and for docs/results.md."""

from collections.abc import Iterable

from .record import races_of, results_of
from .targets import TARGETS


def table(header: list[str], rows: Iterable[Iterable[object]]) -> list[str]:
    lines = [f"| {' | '.join(map(str, row))} |" for row in rows]
    return ["", f"| {' | '.join(header)} |", "|" + "---|" * len(header), *lines] if lines else []


def targets(content: dict) -> list[str]:
    rows = []
    for target in TARGETS:
        value = target.measure(content)
        outcome = (
            ("not measured", "") if value is None else (target.shown(value), "yes" if target.is_met(value) else "no")
        )
        rows.append((target.what, target.against, target.shown(target.wanted), *outcome))
    return table(["What", "Against", "Target", "Measured", "Met"], rows)


def races(content: dict) -> list[str]:
    rows = []
    for label, race in races_of(content).items():
        times = [
            f"{name} {score['milliseconds']:.3g}" if score["milliseconds"] else f"{name} failed its check"
            for name, score in race["scores"].items()
            if not score["refusal"]
        ]
        rows.append((f"`{label}`", race["backend"], ", ".join(times)))
    return table(["Op", "Fastest back end", "Forward + backward, ms"], rows)


def profile(content: dict, kernels: int = 14) -> list[str]:
    lines = []
    for job, result in results_of(content, "profile ").items():
        rows = [(f"`{row['kernel'][:60]}`", f"{row['launches']:.0f}", f"{row['ms']:.1f}") for row in result["kernels"]]
        total = (
            f"all kernels, in a step of {result['step_ms']:.1f} ms",
            f"{result['launches']:.0f}",
            f"{result['ms']:.1f}",
        )
        lines += table([f"Kernel, {job.removeprefix('profile ')} step", "Launches", "ms"], [*rows[:kernels], total])
    return lines


def faults(content: dict) -> list[str]:
    rows = [(job, outcome.get("error") or outcome.get("skipped")) for job, outcome in content["jobs"].items()]
    for job, scores in results_of(content, "check ").items():
        rows += [(f"{job}, {label}", score["fault"]) for label, score in scores.items()]
    for label, race in races_of(content).items():
        rows += [(f"{label}, {tried['configs'][tried['kernel']]}", tried["fault"]) for tried in race["sweep"]]
    for job, result in results_of(content, "time ").items():
        rows.append((job, None if result["all_passed"] else "a contender failed, and has no row"))
    return table(["Failed or skipped", "Why"], [(name, " ".join(why.split())[:160]) for name, why in rows if why])


def for_terminal(content: dict) -> list[str]:
    return [*profile(content), *races(content), *faults(content)[:25], *targets(content)]
