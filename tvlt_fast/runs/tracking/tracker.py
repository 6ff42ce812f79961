"""The trainer's side: it starts the sender, leaves pictures for it, and in the end waits for it a little."""

import contextlib
import importlib.util
import json
import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

import PIL.Image
from torch import Tensor

from ... import files
from ...errors import SettingError
from ...recipes.recipe import Recipe
from ..logs import METRICS_FILE
from .sender import PICTURES
from .services import FINISHED

FOLDER = "tracker"
FINISH_SECONDS = 60  # that the sender gets after the last step
STOP_SECONDS = 10  # and after a signal or an error

logger = logging.getLogger("tvlt_fast")


def check_installed(tracker: str) -> None:
    if tracker != "none" and importlib.util.find_spec(tracker) is None:
        raise SettingError(f"--tracker {tracker} needs its library: pip install {tracker}")


def picture_path(run: Path, name: str, step: int) -> Path:
    (run / FOLDER / PICTURES).mkdir(parents=True, exist_ok=True)
    return run / FOLDER / PICTURES / f"{name}-{step}.png"


def leave_pictures(run: Path, step: int, pictures: dict[str, Tensor]) -> None:
    for name, picture in pictures.items():
        with files.atomically(picture_path(run, name, step)) as partial:
            PIL.Image.fromarray(picture.permute(1, 2, 0).cpu().numpy()).save(partial, "PNG")


class Tracker:
    """Sends the run's log, from its start, to the recipe's tracker. The run stands at `step`."""

    def __init__(self, run: Path, recipe: Recipe, step: int) -> None:
        self._name = recipe.training.tracker
        (run / FOLDER).mkdir(exist_ok=True)
        arguments = self._name, run / FOLDER, run / METRICS_FILE, json.dumps(recipe.fields()), step
        self._sender = subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.sender", *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=2,  # standard output is for results
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},  # to import what we import
            text=True,
            start_new_session=True,  # so that Ctrl-C reaches only the trainer
        )

    def close(self, ending: str) -> None:
        try:
            self._sender.communicate(f"{ending}\n", FINISH_SECONDS if ending == FINISHED else STOP_SECONDS)
        except subprocess.TimeoutExpired:
            pass
        finally:
            if self._sender.poll() is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self._sender.pid, signal.SIGKILL)
        if self._sender.wait():
            logger.warning("%s may lack part of this run; to send the rest, see docs/training.md", self._name)
