"""One card's results on disk, and the table of tuned configurations that is drawn from them."""

import dataclasses
import hashlib
import json
import re
from pathlib import Path
from typing import Self

import torch

from tvlt_fast import files
from tvlt_kernels.backend.cache import source_digest
from tvlt_kernels.backend.requirements import architecture

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "bench/results/cards"


@dataclasses.dataclass
class Record:
    path: Path
    table_path: Path
    content: dict

    @classmethod
    def open(cls, device: torch.device, versions: dict[str, str], folder: Path, tables: Path) -> Self:
        """Results of other code or of other versions are dropped, so that a file describes one state of things."""
        card = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
        name = re.sub(r"\W+", "-", card.lower()) + ".json"
        code = source_digest(ROOT / "kernels", ROOT / "tvlt_fast", ROOT / "csrc", suffixes=(".py", ".cu", ".h"))
        header = {"card": card, "architecture": architecture(device), "versions": versions, "code": code}
        stored = json.loads((folder / name).read_bytes()) if (folder / name).exists() else {}
        is_current = all(stored.get(key) == value for key, value in header.items())
        return cls(folder / name, tables / name, stored if is_current else header | {"jobs": {}})

    @property
    def digest(self) -> str:
        """Of the card, the versions and the code."""
        header = {key: value for key, value in self.content.items() if key != "jobs"}
        return hashlib.sha256(json.dumps(header).encode()).hexdigest()[:16]

    def has(self, job: str) -> bool:
        """A failed check stands, as it keeps its back end out of later jobs. Other jobs get another try."""
        outcome = self.content["jobs"].get(job, {})
        return "result" in outcome or ("error" in outcome and job.startswith("check"))

    def crashed_backends(self) -> list[str]:
        jobs = self.content["jobs"]
        return [name.removeprefix("check ") for name in jobs if name.startswith("check ") and "error" in jobs[name]]

    def save(self) -> list[Path]:
        documents = {self.path: self.content}
        tuned = {
            label: {name: score["configs"] for name, score in race["scores"].items() if _is_tuned(score)}
            for label, race in races_of(self.content).items()
        }
        if tuned:
            table = json.loads(self.table_path.read_bytes()) if self.table_path.exists() else {"configs": {}}
            header = {key: self.content[key] for key in ("card", "architecture")}
            documents[self.table_path] = header | {"configs": table["configs"] | tuned}
        for path, document in documents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            files.write_text(path, json.dumps(document, indent=1) + "\n")
        return list(documents)


def _is_tuned(score: dict) -> bool:
    return bool(score["configs"] and score["milliseconds"])


def results_of(content: dict, prefix: str) -> dict[str, dict]:
    """By job, for those that finished and whose names start so."""
    jobs = content["jobs"]
    return {name: jobs[name]["result"] for name in jobs if name.startswith(prefix) and "result" in jobs[name]}


def races_of(content: dict) -> dict[str, dict]:
    """By label."""
    return {label: race for result in results_of(content, "race ").values() for label, race in result.items()}
