"""The process that follows a run's metrics.jsonl and sends it to a tracker. It imports no torch.

It notes how far it has come, so whatever an outage holds back is sent later, by it or by the next one.
"""

import dataclasses
import json
import math
import select
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import PIL.Image

from ... import files
from ...redaction import without_secrets
from .services import FAILED, SERVICES, Service

PICTURES = "pictures"  # the folder where they wait, each named NAME-STEP.png
POLL_SECONDS = 2
RETRY_SECONDS = 30


@dataclasses.dataclass
class Progress:
    run_id: str = ""
    step: int = 0  # all earlier ones have been sent
    names: list[str] = dataclasses.field(default_factory=list)  # those sent of it; a validation adds to its row later


class Sender:
    def __init__(self, tracker: str, folder: Path, metrics: Path, recipe: dict[str, Any], resumed_at: int) -> None:
        self._tracker = tracker
        self._folder = folder
        self._metrics = metrics
        self._recipe = recipe
        self._record = folder / f"{tracker}.json"
        self._progress = Progress(**next(iter(files.read_json_lines(self._record)), {}))
        if self._progress.step > resumed_at:  # the steps after the checkpoint are taken again
            self._progress = Progress(self._progress.run_id, resumed_at + 1)
        self._service: Service | None = None
        self._offset = 0  # of the last row that was read

    def send(self, ending: str | None = None) -> None:
        """Send all that is new, and with an `ending`, close the tracker's run."""
        before = dataclasses.asdict(self._progress)
        try:
            service = self._service = self._service or self._open()
            for row in self._rows():
                self._send_row(service, row)
        finally:
            if dataclasses.asdict(self._progress) != before:
                self._save()
        for path in sorted((self._folder / PICTURES).glob("[!.]*.png"), key=_step_of):
            with PIL.Image.open(path) as image:
                service.picture(_step_of(path), path.stem.rpartition("-")[0], image.convert("RGB"))
            path.unlink()
        if ending:
            service.close(ending)

    def _open(self) -> Service:
        service = SERVICES[self._tracker](self._folder)
        name = self._folder.resolve().parent.name
        if not self._progress.run_id:
            self._progress.run_id = service.create(name)
            self._save()
        service.open(self._progress.run_id, name, self._recipe)
        return service

    def _rows(self) -> Iterator[dict[str, Any]]:
        with self._metrics.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                try:
                    row = json.loads(line)
                except ValueError:  # it is being written
                    return
                self._offset = file.tell() - len(line)
                yield row

    def _send_row(self, service: Service, row: dict[str, Any]) -> None:
        step = row.pop("step")
        sent = self._progress.names if step == self._progress.step else []
        new = {name: math.nan if value is None else value for name, value in row.items() if name not in sent}
        if new and step >= self._progress.step:
            service.metrics(step, new)
            self._progress = Progress(self._progress.run_id, step, list(row))

    def _save(self) -> None:
        files.write_text(self._record, files.json_lines([dataclasses.asdict(self._progress)]))


def _step_of(picture: Path) -> int:
    return int(picture.stem.rpartition("-")[2])


def follow(sender: Sender, tracker: str) -> bool:
    """Send until standard input says how the run has ended, and tell whether all was sent."""
    ending = None
    problem = ""
    while True:
        try:
            sender.send(ending)
            problem = ""
        except Exception as error:  # each tracker has errors of its own
            cause = without_secrets(f"{type(error).__name__}: {error}")
            if not problem:
                print(f"Training goes on, but {tracker} cannot be reached: {cause}", file=sys.stderr, flush=True)
            problem = cause
        if ending:
            return not problem
        if select.select([sys.stdin], [], [], RETRY_SECONDS if problem else POLL_SECONDS)[0]:
            ending = sys.stdin.readline().strip() or FAILED  # a trainer that is killed says nothing


def main(tracker: str, folder: str, metrics: str, recipe: str, resumed_at: str) -> None:
    with filelock.FileLock(Path(folder, ".lock")):  # the sender of a trainer that was killed may not have ended yet
        sender = Sender(tracker, Path(folder), Path(metrics), json.loads(recipe), int(resumed_at))
        sys.exit(0 if follow(sender, tracker) else 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
