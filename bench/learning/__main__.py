"""Train on real data beside plain baselines: `python -m bench.learning DATA`. See docs/learning.md for DATA.

Each result is added to OUT/results.jsonl as it comes, and the same command resumes.
"""

import argparse
import collections
import logging
import statistics
from pathlib import Path
from typing import Any

import cpuinfo
import torch

from tvlt_fast import files

from .experiments import EXPERIMENTS, Trial

Result = dict[str, Any]


def run(data: Path, out: Path, names: list[str], seeds: list[int]) -> list[Result]:
    out.mkdir(parents=True, exist_ok=True)
    path = out / "results.jsonl"
    machine = {"processor": cpuinfo.get_cpu_info()["brand_raw"], "torch": torch.__version__}
    for seed in seeds:
        for name in names:
            experiment = EXPERIMENTS[name]
            contenders = {"ours": experiment.ours}
            if experiment.baseline and (seed == 0 or experiment.baseline_is_seeded):
                contenders["baseline"] = experiment.baseline
            for contender, function in contenders.items():
                key = {"experiment": name, "contender": contender, "seed": seed}
                if any(key.items() <= result.items() for result in files.read_json_lines(path)):
                    continue
                trial = Trial(data, out, seed)
                result = key | {"scores": function(trial), "seconds": [round(each) for each in trial.seconds]}
                print(result, flush=True)
                files.write_text(path, files.json_lines([*files.read_json_lines(path), result | machine]))
    return files.read_json_lines(path)


def table_of(results: list[Result]) -> str:
    """Return Markdown with each score in percent, its seeds, its baseline, and one training's processor time."""
    columns: dict[tuple[str, str], dict[str, list[float]]] = {}
    seconds = collections.defaultdict(list)
    for result in sorted(results, key=lambda result: (list(EXPERIMENTS).index(result["experiment"]), result["seed"])):
        seconds[result["experiment"]] += result["seconds"]
        for name, value in result["scores"].items():
            row = columns.setdefault((result["experiment"], name), {"ours": [], "baseline": []})
            row[result["contender"]].append(value if name.startswith("loss") else 100 * value)
    lines = ["| Experiment | Score | Ours | By seed | Baseline | Seconds |", "|---|---|--:|---|--:|--:|"]
    for (experiment, name), row in columns.items():
        ours, baseline = (f"{statistics.fmean(values):.1f}" if values else "" for values in row.values())
        by_seed = ", ".join(f"{value:.1f}" for value in row["ours"])
        time = f"{statistics.fmean(seconds[experiment]):.0f}" if seconds[experiment] else ""
        lines.append(f"| {experiment} | {name} | {ours} | {by_seed} | {baseline} | {time} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the tables; experiments that lack theirs are left out")
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    parser.add_argument("--only", nargs="+", choices=EXPERIMENTS, default=list(EXPERIMENTS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    names = [name for name in arguments.only if (arguments.data / f"{EXPERIMENTS[name].table}.csv").exists()]
    lacking = sorted({f"{EXPERIMENTS[name].table}.csv" for name in arguments.only if name not in names})
    if not names:
        parser.error(f"{arguments.data} has none of {', '.join(lacking)}")
    if lacking:
        print(f"Leaving out what needs {', '.join(lacking)}")
    torch.set_num_threads(1)
    logging.getLogger("tvlt_fast").setLevel(logging.ERROR)
    print(table_of(run(arguments.data, arguments.out, names, arguments.seeds)))


if __name__ == "__main__":
    main()
