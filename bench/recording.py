"""Writes a CPU benchmark's results down, with the machine that they are from."""

import json
from pathlib import Path
from typing import Any

import torch


def append_results(path: Path | None, rows: list[dict[str, Any]]) -> None:
    """Print the rows, and add them to a JSON Lines file with the processor that they were measured on."""
    about = Path("/proc/cpuinfo").read_text().splitlines()
    processor = next(line for line in about if line.startswith("model name")).partition(": ")[2]
    for row in rows:
        print(json.dumps(row), flush=True)
        if path is not None:
            with path.open("a") as file:
                file.write(json.dumps(row | {"processor": processor, "torch": torch.__version__}) + "\n")
