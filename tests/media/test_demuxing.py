"""PyAV's packet generator frees its buffer only when it is closed or used up, not when it is dropped."""

import av
import PIL.Image
import pytest

from tests.media.support import write_video
from tvlt_fast import load_clip


class Watched:
    """An open file that notes the generators which it gives out."""

    def __init__(self, file, generators):
        self._file = file
        self._generators = generators

    def __getattr__(self, name):
        return getattr(self._file, name)

    def demux(self, *arguments, **options):
        self._generators.append(self._file.demux(*arguments, **options))
        return self._generators[-1]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.png"])
def test_no_packet_generator_is_left_unfinished(tmp_path, monkeypatch, name):
    path = tmp_path / name
    if name == "a.png":
        PIL.Image.new("RGB", (32, 32)).save(path)
    else:
        write_video(path)
    generators = []
    open_file = av.open
    monkeypatch.setattr(av, "open", lambda *arguments, **options: Watched(open_file(*arguments, **options), generators))
    load_clip(path, end=None if name == "a.png" else 1)
    assert generators
    assert [list(generator) for generator in generators] == [[]] * len(generators)
