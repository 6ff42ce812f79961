import pytest

from examples.timeline import write_recording
from tests.tasks.support import train


@pytest.fixture(scope="session")
def classifier(clips, tmp_path_factory):
    """A run that has learnt the demo's colours."""
    unregularised = {"label_smoothing": 0, "modality_dropout": 0, "motion_gain": 1}
    return train("classify-tiny", clips, tmp_path_factory.mktemp("classifier"), steps=25, batch=8, **unregularised)


@pytest.fixture(scope="session")
def recording(clips, tmp_path_factory):
    return write_recording(clips.parent, tmp_path_factory.mktemp("recording") / "recording.mp4")


@pytest.fixture(scope="session")
def aligned(clips, tmp_path_factory):
    """A retrieval run whose matching head and contrastive head have both learnt which tone goes with which colour."""
    fields = {"contrastive_width": 16, "contrastive_weight": 1, "matching_drop_ratio": 0.5}
    return train("retrieval-tiny", clips, tmp_path_factory.mktemp("aligned"), steps=40, batch=12, **fields)
