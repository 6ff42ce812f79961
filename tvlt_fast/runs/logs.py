"""metrics.jsonl, skipped.jsonl and TensorBoard. A resumed run first drops what came after its checkpoint."""

import os
import time
from pathlib import Path
from typing import Any

from torch import Tensor

from .. import files

METRICS_FILE = "metrics.jsonl"
SKIPPED_FILE = "skipped.jsonl"
BOARD_FOLDER = "tensorboard"


def unreadable_files(run: Path) -> set[str]:
    return {str(row.get("file")) for row in files.read_json_lines(run / SKIPPED_FILE)}


class Logs:
    """Every write is done by the time its call returns, so a full disk is an error there and not in some thread."""

    def __init__(self, run: Path, step: int) -> None:
        # Slow to import, and only the main rank needs them.
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # type: ignore[import-untyped]
        from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]
        from torch.utils.tensorboard import summary

        self.run = run
        self._event = Event
        self._record_writer = RecordWriter
        self._summary = summary
        metrics = self._keep_until(METRICS_FILE, step)
        self._last_row = metrics[-1] if metrics else {}
        self._keep_until(SKIPPED_FILE, step)
        (run / BOARD_FOLDER).mkdir(exist_ok=True)
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        self._board = run / BOARD_FOLDER / f"events.out.tfevents.{seconds}.{nanoseconds:09}"
        # A new session hides the earlier events from its step on.
        self._add_events(step + 1, [{"file_version": "brain.Event:2"}, {"session_log": {"status": SessionLog.START}}])

    def metrics(self, row: dict[str, Any]) -> None:
        """Append a row, or extend the last one if it is of the same step, as after a validation."""
        is_same_step = self._last_row.get("step") == row["step"]
        whole = self._last_row | row if is_same_step else row
        with (self.run / METRICS_FILE).open("r+b") as file:
            file.seek(-len(files.json_lines([self._last_row])) if is_same_step else 0, os.SEEK_END)
            file.write(files.json_lines([whole]).encode())
            file.truncate()
        self._last_row = whole
        scalars = (self._summary.scalar(name, value) for name, value in row.items() if name != "step")
        self._add_events(row["step"], [{"summary": scalar} for scalar in scalars])

    def skipped(self, step: int, reasons: dict[str, str]) -> None:
        rows = ({"step": step, "file": path, "reason": reason} for path, reason in reasons.items())
        with (self.run / SKIPPED_FILE).open("a", encoding="utf-8") as file:
            file.write(files.json_lines(rows))

    def pictures(self, step: int, pictures: dict[str, Tensor]) -> None:
        images = (self._summary.image(name, picture, dataformats="CHW") for name, picture in pictures.items())
        self._add_events(step, [{"summary": image} for image in images])

    def flush(self) -> None:
        """Flush to disk, so that a checkpoint which survives a power cut has its rows."""
        for name in (METRICS_FILE, SKIPPED_FILE):
            files.flush(self.run / name)

    def _keep_until(self, name: str, step: int) -> list[dict[str, Any]]:
        rows = files.read_json_lines(self.run / name)
        rows = [row for row in rows if isinstance(row.get("step"), int) and row["step"] <= step]
        files.write_text(self.run / name, files.json_lines(rows))
        return rows

    def _add_events(self, step: int, events: list[dict[str, Any]]) -> None:
        with self._board.open("ab") as file:
            writer = self._record_writer(file)
            for fields in events:
                writer.write(self._event(wall_time=time.time(), step=step, **fields).SerializeToString())
