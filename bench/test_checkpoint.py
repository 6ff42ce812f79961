import itertools

from tvlt_fast.benchmark.workload import Workload
from tvlt_fast.runs import best, checkpoints

from .support import DEVICE


def test_saving_the_base_model_and_its_optimiser(timed, benchmark, tmp_path):
    stepper = Workload().stepper(DEVICE)
    numbers = itertools.count()
    stepper.update_weights(0)  # makes the optimiser's state

    def save():
        state = {"step": next(numbers), "validation_loss": None}
        folder = checkpoints.save(tmp_path, stepper.task.model, {}, stepper.state(), state)
        best.prune(tmp_path, 1)
        return sum(path.stat().st_size for path in folder.iterdir())

    size = timed(save, "checkpoint: base model, flushed to disk", "tvlt-fast", rounds=3, warm_up=0)
    benchmark.extra_info["notes"] = [f"{size / 1e9:.2f} GB"]
