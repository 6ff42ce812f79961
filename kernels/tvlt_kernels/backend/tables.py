"""The tuned configurations that ship with the package: one file a measured GPU, written by `python -m bench.card`.

They only seed the trial, which still checks and races every back end on the user's own GPU.
"""

import json
from pathlib import Path

from .op import Config

FOLDER = Path(__file__).parents[1] / "tables"


def shipped_configs(card: str, architecture: int, label: str) -> dict[str, dict[str, Config]]:
    """By back end and kernel, from this GPU's table, or else from another GPU's of its architecture."""
    tables = [json.loads(path.read_bytes()) for path in sorted(FOLDER.glob("*.json"))]
    tables = [table for table in tables if table["architecture"] == architecture and label in table["configs"]]
    tables.sort(key=lambda table: table["card"] != card)
    return tables[0]["configs"][label] if tables else {}
