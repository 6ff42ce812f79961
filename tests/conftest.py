"""With a GPU the kernels run natively. Without one, the same tests run them under Triton's interpreter."""

import logging
import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or ONNX Runtime reports to its makers

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so it must precede that import
    from tests.kernels import interpreter

    interpreter.install()

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=10,
    deadline=None,
    database=None,
    phases=[Phase.explicit, Phase.generate],  # shrinking a failure takes minutes under the interpreter
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Parallel workers that each use every core only slow one another down. numpy reads this when it is imported."""
    if config.getoption("numprocesses", None):
        os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True)
def _unchanged_scheduling():
    """Under a real-time policy, a thread that spins on its helpers, as OpenBLAS does, starves them for ever."""
    policy = os.sched_getscheduler(0)
    yield
    assert os.sched_getscheduler(0) == policy, "this test changed the scheduling policy of the tests after it"


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _plain_logging():
    """The command line takes over the loggers, which would hide later tests' messages from caplog."""
    yield
    for logger in map(logging.getLogger, ("tvlt_fast", "tvlt_kernels")):
        logger.handlers, logger.propagate, logger.level = [], True, logging.NOTSET


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Tests neither read nor change the user's own trial results and demo clips."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    """A manifest of 24 training and 8 validation clips of different lengths, whose sound depends on the picture."""
    from tvlt_fast.data.demo import write_demo  # the kernel tests run without the media libraries

    folder = tmp_path_factory.mktemp("clips") / "demo"
    write_demo(folder, 32)
    return folder / "manifest.csv"


@pytest.fixture(scope="session")
def imagenet_mae():
    """The name of the real ImageNet MAE weights, once they are downloaded."""
    from tvlt_fast.errors import WeightsError
    from tvlt_fast.models.weights import storage

    try:
        return storage.read("facebook/vit-mae-base").source
    except WeightsError as error:
        if "did not supply" not in str(error):
            raise
        pytest.skip("facebook/vit-mae-base cannot be downloaded")
