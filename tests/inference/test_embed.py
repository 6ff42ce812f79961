"""Pooling, and files that lack a modality."""

import numpy as np
import PIL.Image
import pytest
import torch

import tvlt_fast
from tests.inference.support import HERE
from tests.media.support import picture, write_video
from tests.models.support import SMALL
from tvlt_fast.errors import SettingError
from tvlt_kernels import log_mel


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    PIL.Image.fromarray(picture(3)).save(folder / "still.png")
    return [
        write_video(folder / "both.mp4", 1),
        write_video(folder / "sound.wav", 0.7, codec=None, audio="pcm_s16le"),
        write_video(folder / "silent.mp4", 1, audio=None),
        folder / "still.png",
    ]


@torch.no_grad()
def alone(model, path, pool):
    """None if the file has no such tokens."""
    frames = None
    if path.suffix == ".wav":
        waveform = tvlt_fast.load_waveform(path)
    else:
        clip = tvlt_fast.load_clip(path, num_frames=2)
        frames = clip.frames[None]
        waveform = clip.waveform
    features = model.encode(frames, None if waveform is None else log_mel(waveform[None])[0])
    grids = {"cls": [features.cls], "video": [features.video], "audio": [features.audio]}
    grids["mean"] = [features.video, features.audio]
    tokens = [grid.reshape(-1, grid.shape[-1]) for grid in grids[pool] if grid is not None]
    return torch.cat(tokens).mean(0).numpy() if tokens else None


@pytest.mark.parametrize("micro_batch", [1, 4])
@pytest.mark.parametrize("pool", ["cls", "mean", "video", "audio"])
def test_each_file_gets_the_mean_of_its_own_tokens_or_is_named(pool, micro_batch, files):
    model = tvlt_fast.Tvlt(tvlt_fast.TvltConfig(**SMALL))
    results = tvlt_fast.embed(model, files, pool=pool, num_frames=2, micro_batch=micro_batch, **HERE)
    expected = {str(path): alone(model, path, pool) for path in files}
    assert [path for path, _ in results.skipped] == [path for path, vector in expected.items() if vector is None]
    assert len(results.rows) == {"video": 3, "audio": 2}.get(pool, 4)
    for row in results.rows:
        np.testing.assert_allclose(row["embedding"], expected[row["file"]], atol=1e-4)


def test_an_audio_file_has_windows_and_is_a_videos_sound_alone(classifier, tmp_path):
    video = write_video(tmp_path / "a.mov", 4, audio="pcm_s16le")
    (tmp_path / "sounds").mkdir()
    sound = write_video(tmp_path / "sounds/a.wav", 4, codec=None, audio="pcm_s16le")
    of_video = tvlt_fast.embed(classifier, video, windows=True, modality="audio", **HERE).rows
    of_sound = tvlt_fast.embed(classifier, sound.parent, windows=True, **HERE).rows
    assert [row["end"] for row in of_sound] == [row["end"] for row in of_video]
    assert len(of_sound) == 3
    np.testing.assert_allclose(*([row["embedding"] for row in rows] for rows in (of_sound, of_video)), atol=1e-5)
    skipped = tvlt_fast.predict(classifier, sound, modality="video", **HERE).skipped
    assert skipped == [(str(sound), "it has no video stream")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pool": "max"}, "pool must be one of"),
        ({"pool": "audio", "modality": "video"}, "no audio tokens"),
        ({"pool": "video", "modality": "audio"}, "no video tokens"),
    ],
)
def test_what_cannot_be_pooled_is_refused(options, message, classifier, files):
    with pytest.raises(SettingError, match=message):
        tvlt_fast.embed(classifier, files, **options)
