"""Draw docs/results.md and its chart from the JSON files in bench/results/: python -m bench.report"""

import collections
import json
from pathlib import Path

from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
OURS = "tvlt-fast"
INTRODUCTION = """# Results

`python -m bench.report` writes this page from `bench/results/`. [Speed](speed.md) explains each benchmark.
Times are medians. The last column compares a row of ours with the fastest peer of its group in the same run.
"""


def groups_of(result: dict) -> dict[str, list[dict]]:
    groups = collections.defaultdict(list)
    for each in result["benchmarks"]:
        groups[each["group"]].append(each["extra_info"] | {"seconds": each["stats"]["median"]})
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
    return ", ".join([*parts, *row.get("notes", [])])


def section(name: str, result: dict) -> list[str]:
    machine, versions = result["machine_info"], dict(result["machine_info"]["versions"])
    lines = [f"\n## {name}\n", f"Device: {versions.pop('device')}. Host: {machine['cpu']}."]
    lines.append(", ".join(f"{package} {version}" for package, version in versions.items()) + ".\n")
    lines += [
        f"Command: `{machine['command']}`\n",
        "| Benchmark | Contender | Time | Rate | Speed-up |",
        "|---|---|--:|---|--:|",
    ]
    for group, rows in groups_of(result).items():
        ratios = speedups(rows)
        for place, row in enumerate(rows):
            ratio = f"{ratios[row['contender']]:.2f}x" if row["contender"] in ratios else ""
            cells = "" if place else group, row["contender"], duration(row["seconds"]), describe(row), ratio
            lines.append(f"| {' | '.join(cells)} |")
    return lines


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
    results = {path.stem: json.loads(path.read_bytes()) for path in sorted(results_folder.glob("*.json"))}
    lines = [INTRODUCTION.rstrip()]
    if not any("ceilings" in result["machine_info"] for result in results.values()):
        lines.append("\n**No GPU has been measured.**")
    if draw(results, docs / "results.png"):
        lines.append("\n![Speed relative to the fastest peer](results.png)")
    lines += [line for name, result in results.items() for line in section(name, result)]
    (docs / "results.md").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
