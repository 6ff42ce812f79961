"""metrics.jsonl, skipped.jsonl and TensorBoard. A resumed run first drops what came after its checkpoint."""

import json
from pathlib import Path
from typing import Any

from torch import Tensor

from .. import files

METRICS_FILE, SKIPPED_FILE = "metrics.jsonl", "skipped.jsonl"


class Logs:
    def __init__(self, run: Path, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter  # slow to import, and only the leader needs it

        self.run = run
        for name in (METRICS_FILE, SKIPPED_FILE):
            files.write_text(run / name, "".join(_line(row) for row in read_rows(run / name) if row["step"] <= step))
        self._board = SummaryWriter(str(run / "tensorboard"), purge_step=step + 1)

    def close(self) -> None:
        self._board.close()

    def metrics(self, row: dict[str, Any]) -> None:
        self._append(METRICS_FILE, [row])
        for name, value in row.items():
            if name != "step":
                self._board.add_scalar(name, value, row["step"])

    def skipped(self, step: int, reasons: dict[str, str]) -> None:
        self._append(SKIPPED_FILE, [{"step": step, "file": path, "reason": reason} for path, reason in reasons.items()])

    def pictures(self, step: int, pictures: dict[str, Tensor]) -> None:
        for name, picture in pictures.items():
            self._board.add_image(name, picture, step)
        self._board.flush()

    def _append(self, name: str, rows: list[dict[str, Any]]) -> None:
        with (self.run / name).open("a", encoding="utf-8") as file:
            file.writelines(map(_line, rows))


def read_rows(path: Path) -> list[dict[str, Any]]:
    """A crash can leave the last line without its end; it is dropped."""
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1] if line.strip()] if path.exists() else []


def _line(row: dict[str, Any]) -> str:
    return json.dumps(files.json_safe(row)) + "\n"
