"""The trackers, behind one interface."""

import os
import re
import time
import uuid
from pathlib import Path
from typing import Any, Protocol

import PIL.Image

PROJECT = "tvlt-fast"  # unless WANDB_PROJECT or MLFLOW_EXPERIMENT_NAME is set
FINISHED, STOPPED, FAILED = "finished", "stopped", "failed"


class Service(Protocol):
    def __init__(self, folder: Path) -> None:
        """Connect. `folder` is the tracker's own, in the run's folder."""

    def create(self, name: str) -> str:
        """Give the id of a new run."""

    def open(self, run_id: str, name: str, recipe: dict[str, Any]) -> None: ...

    def metrics(self, step: int, values: dict[str, float]) -> None: ...

    def picture(self, step: int, name: str, image: PIL.Image.Image) -> None: ...

    def close(self, ending: str) -> None: ...


class Wandb:
    def __init__(self, folder: Path) -> None:
        import wandb

        self._wandb = wandb
        self._folder = folder

    def create(self, name: str) -> str:
        return uuid.uuid4().hex

    def open(self, run_id: str, name: str, recipe: dict[str, Any]) -> None:
        self._run = self._wandb.init(
            project=os.environ.get("WANDB_PROJECT", PROJECT),
            name=os.environ.get("WANDB_NAME", name),
            id=run_id,
            resume="allow",
            dir=os.environ.get("WANDB_DIR", self._folder),
            settings=self._wandb.Settings(console="off", quiet=True),
        )
        self._run.config.update(recipe, allow_val_change=True)
        # W&B's own step may only rise, and a resumed run repeats the steps after its checkpoint.
        self._run.define_metric("*", step_metric="step")

    def metrics(self, step: int, values: dict[str, float]) -> None:
        self._run.log({"step": step} | values)

    def picture(self, step: int, name: str, image: PIL.Image.Image) -> None:
        self._run.log({"step": step, name: self._wandb.Image(image)})

    def close(self, ending: str) -> None:
        self._run.finish(exit_code=int(ending == FAILED))


class Mlflow:
    def __init__(self, folder: Path) -> None:
        import mlflow

        self._mlflow = mlflow
        self._client = mlflow.MlflowClient()

    def create(self, name: str) -> str:
        wanted = os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT)
        found = self._client.get_experiment_by_name(wanted)
        experiment = found.experiment_id if found else self._client.create_experiment(wanted)
        return self._client.create_run(experiment, run_name=name).info.run_id

    def open(self, run_id: str, name: str, recipe: dict[str, Any]) -> None:
        self._id = run_id
        known = self._client.get_run(run_id).data.params
        self._client.update_run(run_id, "RUNNING")
        fields = {field: str(value) for field, value in recipe.items()}
        entities = self._mlflow.entities
        params = [entities.Param(field, value) for field, value in fields.items() if field not in known]
        # A parameter cannot change, so a field that has, such as the steps of an extended run, becomes a tag.
        tags = [entities.RunTag(field, value) for field, value in fields.items() if known.get(field, value) != value]
        self._client.log_batch(run_id, params=params, tags=tags, synchronous=True)

    def metrics(self, step: int, values: dict[str, float]) -> None:
        now = round(1000 * time.time())
        metrics = [self._mlflow.entities.Metric(_plain(name), value, now, step) for name, value in values.items()]
        self._client.log_batch(self._id, metrics, synchronous=True)

    def picture(self, step: int, name: str, image: PIL.Image.Image) -> None:
        self._client.log_image(self._id, image, key=_plain(name), step=step, synchronous=True)

    def close(self, ending: str) -> None:
        self._client.set_terminated(self._id, {FINISHED: "FINISHED", STOPPED: "KILLED", FAILED: "FAILED"}[ending])


def _plain(name: str) -> str:
    """MLflow refuses a name such as recall@1."""
    return re.sub(r"[^\w. -]", "_", name.replace("@", "_at_"))


SERVICES: dict[str, type[Service]] = {"wandb": Wandb, "mlflow": Mlflow}
