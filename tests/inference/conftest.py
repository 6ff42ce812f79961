import pytest

from examples.timeline import write_recording
from tests.tasks.support import train


@pytest.fixture(scope="session")
def classifier(clips, tmp_path_factory):
    """A run that has learnt the demo's colours."""
    return train("classify-tiny", clips, tmp_path_factory.mktemp("classifier"), steps=20, batch=8)


@pytest.fixture(scope="session")
def recording(clips, tmp_path_factory):
    return write_recording(clips.parent, tmp_path_factory.mktemp("recording") / "recording.mp4")
