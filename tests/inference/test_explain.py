"""`predict --explain` points at a cue that is planted in noise: a coloured square, or a short tone."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import tvlt_fast
from tests.inference.support import HERE
from tests.tasks.support import as_json
from tests.train.support import cli
from tvlt_fast import Tvlt
from tvlt_fast.media.encode import VideoWriter
from tvlt_kernels import SAMPLE_RATE, log_mel

COLOURS = {"red": (255, 0, 0), "blue": (0, 0, 255)}
TONES = {"low": (700, 1), "high": (6000, 5)}  # hertz, and the frequency patch that holds it
LABELS = [*COLOURS, *TONES, "nothing"]  # without the last, one class could be told by the absence of the other cues
STEP = 16 * 512  # the samples of one patch
CLIPS = {"num_frames": 2, "frame_height": 48, "frame_width": 64, "window_samples": SAMPLE_RATE}
SHAPE = {"width": 32, "depth": 2, "heads": 2, "decoder_depth": 0, "linear_classifier": True}


def planted(label, place, random):
    """A second of noise. `place` is a square's frame, row and column, or a tone's time step."""
    frames = random.integers(90, 160, (2, 48, 64, 3), np.uint8)
    waveform = random.normal(0, 0.003, SAMPLE_RATE).astype(np.float32)
    if label in COLOURS:
        frame, row, column = place
        frames[frame, 16 * row : 16 * row + 16, 16 * column : 16 * column + 16] = COLOURS[label]
    elif label in TONES:
        tone = np.sin(2 * np.pi * TONES[label][0] * np.arange(STEP) / SAMPLE_RATE) * np.hanning(STEP)
        waveform[place * STEP : (place + 1) * STEP] += 0.5 * tone
    return frames, waveform


def written(path, *cues):
    """A file with a second for each cue."""
    random = np.random.default_rng(1)
    with VideoWriter(path) as writer:
        writer.add_video("ffv1", (64, 48), 2, "bgr0")
        writer.add_audio("pcm_s16le")
        for frames, waveform in (planted(label, place, random) for label, place in cues):
            for frame in frames:
                writer.write_frame(frame)
            writer.write_sound(waveform)
    return path


@pytest.fixture(scope="module")
def finder(tmp_path_factory):
    """The folder of a classifier that has learnt the four cues, wherever they are."""
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    labels = LABELS * 40
    places = [random.integers((2, 3, 4)) if label in COLOURS else random.integers(5) for label in labels]
    frames, waveforms = zip(*(planted(*cue, random) for cue in zip(labels, places, strict=True)), strict=True)
    video = torch.from_numpy(np.stack(frames)).permute(0, 1, 4, 2, 3)
    mel, _lengths = log_mel(torch.from_numpy(np.stack(waveforms)))
    model = Tvlt.untrained(LABELS, **SHAPE, pooling="mean")
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for _step in range(150):
        rows = torch.randint(len(labels), (12,))
        F.cross_entropy(model(video[rows], mel[rows]), rows % len(LABELS)).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.recipe = CLIPS
    model.save_pretrained(folder := tmp_path_factory.mktemp("finder"))
    return folder


def hottest(heat):
    return tuple(map(int, np.unravel_index(int(heat.argmax()), heat.shape)))


@pytest.mark.parametrize(("label", "place"), [("red", (0, 2, 1)), ("red", (1, 0, 3)), ("blue", (1, 1, 0))])
def test_the_heat_is_on_the_square(finder, label, place, tmp_path):
    found = tvlt_fast.explain(finder, written(tmp_path / "clip.mkv", (label, place)), **HERE)
    assert found.label == found.answer["label"] == label
    assert hottest(found.video_heat) == place
    assert found.video_heat.max() > 3 * found.audio_heat.max()


@pytest.mark.parametrize(("label", "step"), [("low", 1), ("high", 4)])
def test_the_heat_is_on_the_tone(finder, label, step, tmp_path):
    found = tvlt_fast.explain(finder, written(tmp_path / "clip.mkv", (label, step)), **HERE)
    assert found.label == label
    assert hottest(found.audio_heat) == (step, TONES[label][1])
    assert found.audio_heat.max() > 3 * found.video_heat.max()


def test_the_heat_adds_up_to_the_scores_rise_from_grey_and_silence(finder, tmp_path, monkeypatch):
    monkeypatch.setattr("tvlt_fast.inference.explain.STEPS", 64)
    found = tvlt_fast.explain(finder, written(tmp_path / "clip.mkv", ("red", (0, 1, 1))), **HERE)
    video = torch.stack([found.frames / 127.5 - 1, torch.zeros(found.frames.shape)])
    logits = Tvlt.from_pretrained(finder)(video, torch.stack([found.mel, torch.full_like(found.mel, -1)]))
    score, blank = (logits[:, LABELS.index("red")] - logits.mean(1)).tolist()
    assert (found.video_heat.sum() + found.audio_heat.sum()).item() == pytest.approx(score - blank, rel=0.05)


@pytest.mark.parametrize("options", [{}, {"fast": True}])
def test_a_long_file_is_explained_by_the_window_that_speaks_for_the_label(finder, options, tmp_path):
    path = written(tmp_path / "long.mkv", ("red", (0, 0, 0)), ("blue", (1, 2, 2)), ("red", (1, 1, 1)))
    found = tvlt_fast.explain(finder, path, label="blue", **HERE | options)
    (row,) = tvlt_fast.predict(finder, path, **HERE | options).rows
    assert (found.answer["label"], found.answer["probability"]) == (row["label"], pytest.approx(row["probability"]))
    assert (found.start, found.end) == pytest.approx((1, 2))
    assert hottest(found.video_heat) == (1, 2, 2)


@pytest.mark.parametrize("modality", ["both", "audio", "video"])
@pytest.mark.parametrize("config", [{"separate_encoders": True}, {"audio_patch": "2x128", "motion_gain": 10.0}])
def test_other_architectures_frozen_and_on_one_modality(config, modality, tmp_path):
    model = Tvlt.untrained(LABELS, **SHAPE | config).requires_grad_(False)
    model.recipe = CLIPS | {"modality": modality, "multi_label": True}
    found = tvlt_fast.explain(model, written(tmp_path / "clip.mkv", ("low", 2)), **HERE)
    heats = {"video": found.video_heat, "audio": found.audio_heat}
    shapes = {"video": (2, 3, 4), "audio": (44, 1) if "audio_patch" in config else (6, 8)}
    for name, heat in heats.items():
        assert (heat.shape == shapes[name] and heat.std() > 0) if modality in (name, "both") else heat is None
    assert not any(module._forward_hooks for module in model.modules())


def test_the_command_colours_the_square_and_still_answers(finder, tmp_path):
    def red_centre(place):
        path = written(tmp_path / "clip.mkv", ("blue", place))
        (row,) = as_json("predict", finder, path, "--explain", tmp_path / "why.png", "--overwrite")
        assert row["label"] == "blue"
        pixels = np.asarray(Image.open(tmp_path / "why.png").convert("RGB")).astype(int)
        return np.argwhere(pixels[..., 0] - pixels[..., 1] > 150).mean(0) / pixels.shape[:2]

    (top, left), (bottom, right) = red_centre((0, 0, 0)), red_centre((1, 2, 3))
    assert top + 0.1 < bottom < 0.5  # the spectrogram is below
    assert left < 0.5 < right


def test_what_cannot_be_explained_is_refused(finder, clips, tmp_path):
    path = written(tmp_path / "clip.mkv", ("low", 0))
    (tmp_path / "empty.mp4").touch()
    matcher = Tvlt.untrained(**SHAPE)
    matcher.recipe = {"task": "retrieval"}
    matcher.save_pretrained(tmp_path / "matcher")
    for arguments, status, message in [
        ((finder, path, path), 2, "one file"),
        ((finder, clips), 1, "has 32"),
        ((finder, tmp_path / "empty.mp4"), 1, "empty.mp4"),
        ((finder, path, "--explain-label", "green"), 1, "'green' is not one of"),
        ((tmp_path / "matcher", path), 1, "classifier"),
    ]:
        assert (
            message
            in cli("predict", *arguments, "--explain", tmp_path / "why.png", "--workers", 0, status=status).output
        )
    assert not (tmp_path / "why.png").exists()
