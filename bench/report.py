"""Draw docs/results.md and its chart from the JSON files in bench/results/: python -m bench.report"""

import collections
import json
from pathlib import Path

from matplotlib.figure import Figure

from .card import summary
from .card.record import results_of
from .card.targets import benchmark_rows

ROOT = Path(__file__).parents[1]
OURS = "tvlt-fast"
INTRODUCTION = """# Results

`python -m bench.report` writes this page from `bench/results/`. [Speed](speed.md) explains each benchmark.
Times are medians. A speed-up compares a row of ours with the fastest peer of its group in the same run.
"""


def rows_of(result: dict) -> list[dict]:
    """From a card's file or from pytest-benchmark's."""
    if "jobs" in result:
        return benchmark_rows(result)
    rows = []
    for entry in result["benchmarks"]:
        row = entry["extra_info"] | {"group": entry["group"], "seconds": entry["stats"]["median"]}
        rows.append(row)
        for contender, seconds in row.get("beside", {}).items():
            rate = {"rate": row["rate"] * row["seconds"] / seconds, "unit": row["unit"]}
            rows.append({"group": row["group"], "contender": contender, "seconds": seconds} | rate)
    return [row for row in rows if not row.get("failed")]


def groups_of(result: dict) -> dict[str, list[dict]]:
    groups = collections.defaultdict(list)
    for row in rows_of(result):
        groups[row["group"]].append(row)
    return groups


def speedups(rows: list[dict]) -> dict[str, float]:
    peers = [row["seconds"] for row in rows if not row["contender"].startswith(OURS)]
    ours = [row for row in rows if row["contender"].startswith(OURS)]
    return {row["contender"]: min(peers) / row["seconds"] for row in ours} if peers else {}


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1e3 * seconds:.3g} ms"


def describe(row: dict) -> str:
    parts = (
        [f"{row['rate']:,.{0 if row['rate'] >= 100 else 1 if row['rate'] >= 10 else 2}f} {row['unit']}"]
        if "rate" in row
        else []
    )
    parts += [f"{row['share_of_ceiling']:.0%} of the ceiling"] if "share_of_ceiling" in row else []
    parts += [f"{row['peak_gib']:.1f} GiB"] if "peak_gib" in row else []
    parts += [f"{op} on {backend}" for op, backend in row.get("backends", {}).items()]
    return ", ".join([*parts, *row.get("notes", [])])


def benchmark_table(result: dict) -> list[str]:
    cells = []
    for group, rows in groups_of(result).items():
        ratios = speedups(rows)
        for place, row in enumerate(rows):
            ratio = f"{ratios[row['contender']]:.2f}x" if row["contender"] in ratios else ""
            cells.append(("" if place else group, row["contender"], duration(row["seconds"]), describe(row), ratio))
    return summary.table(["Benchmark", "Contender", "Time", "Details", "Speed-up"], cells)


def heading(name: str, versions: dict[str, str], command: str, host: str = "") -> list[str]:
    packages = ", ".join(f"{package} {version}" for package, version in versions.items() if package != "device")
    machine = f"Device: {versions['device']}." + (f" Host: {host}." if host else "")
    return [f"\n## {name}\n", machine, f"{packages}.\n", f"Command: `{command}`"]


def card_section(name: str, content: dict) -> list[str]:
    steps = []
    for job, ours in results_of(content, "step ").items():
        contenders = {OURS: ours, f"{OURS}, pretrain-fast": ours.get("fast")} | ours["peers"]
        for contender, figures in contenders.items():
            if figures:
                peak = f"{figures['peak_gib']:.1f}" if figures["peak_gib"] else ""
                steps.append((job, contender, f"{figures['samples_per_s']:.1f}", peak))
    backends = {
        label: backend for ours in results_of(content, "step ").values() for label, backend in ours["backends"].items()
    }
    return [
        *heading(name, content["versions"], "python -m bench.card"),
        *summary.targets(content),
        *summary.table(["Step", "Contender", "Clips/s", "Peak GiB"], steps),
        *summary.table(["Op in those steps", "Back end"], backends.items()),
        *summary.races(content),
        *summary.profile(content),
        *benchmark_table(content),
        *summary.faults(content),
    ]


def section(name: str, result: dict) -> list[str]:
    if "jobs" in result:
        return card_section(name, result)
    machine = result["machine_info"]
    lines = heading(name, machine["versions"], machine["command"], machine["cpu"])
    if "note" in result:
        lines.append(f"\n{result['note']}")
    lines += benchmark_table(result)
    return lines + summary.table(["Op", "Route"], machine.get("default_routes", {}).items())


def draw(results: dict[str, dict], path: Path) -> bool:
    bars = {
        f"{group}{contender.removeprefix(OURS).replace(' ', ', ', 1)} [{name}]": ratio
        for name, result in results.items()
        for group, rows in groups_of(result).items()
        for contender, ratio in speedups(rows).items()
    }
    if not bars:
        return False
    figure = Figure((11, 1 + 0.28 * len(bars)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(bars), list(bars.values())), fmt=" %.1fx")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="speed relative to the fastest peer", xscale="log", ylim=(len(bars) - 0.4, -0.6))
    axes.set_xlim(min(0.5, 0.8 * min(bars.values())), 2.5 * max(1, *bars.values()))
    figure.savefig(path, dpi=80)
    return True


def main(results_folder: Path = ROOT / "bench/results", docs: Path = ROOT / "docs") -> None:
    results = {path.stem: json.loads(path.read_bytes()) for path in sorted(results_folder.rglob("*.json"))}
    lines = [INTRODUCTION.rstrip()]
    if draw(results, docs / "results.png"):
        lines.append("\n![Speed relative to the fastest peer](results.png)")
    lines += [line for name, result in results.items() for line in section(name, result)]
    (docs / "results.md").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
