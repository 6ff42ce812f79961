import pytest
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from tests.media.support import picture, write_video


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Five videos whose frame numbers start at 0, 100, ..., 400, and an empty file."""
    folder = tmp_path_factory.mktemp("videos")
    for video in range(5):
        write_video(
            folder / f"{video}.mkv", audio="flac", draw=lambda number, video=video: picture(100 * video + number)
        )
    (folder / "bad.mp4").touch()
    return folder


@pytest.fixture(autouse=True)
def _deaths_noticed_quickly(monkeypatch):
    """torch looks for dead workers only after waiting five seconds for a batch."""
    monkeypatch.setattr(_MultiProcessingDataLoaderIter._try_get_data, "__defaults__", (0.1,))
