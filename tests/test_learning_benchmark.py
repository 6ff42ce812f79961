"""The learning benchmark, short, on generated data with the real sets' difficulties."""

import wave
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

import tvlt_fast
from bench.learning import __main__ as learning
from bench.learning import experiments
from bench.learning.tables import write_table
from tvlt_fast.files import read_json_lines
from tvlt_fast.media.encode import VideoWriter

CLASSES = 4
MELODIES = [(1, 2), (2, 1), (1, 1), (2, 2)]
STROKES = [(8, 2, 8, 14), (2, 8, 14, 8), (3, 3, 13, 13), (3, 13, 13, 3)]


def split_of(number, training_rows):
    return "train" if number < training_rows else "val" if number < training_rows + 64 else "test"


def word(label, rate, random):
    """Two notes, in a voice of any pitch, length and loudness."""
    pitches = np.repeat(MELODIES[label], int(rate * random.uniform(0.1, 0.15))) * random.uniform(600, 800)
    return random.uniform(0.05, 0.5) * np.sin(2 * np.pi * pitches.cumsum() / rate) + random.normal(
        0, 0.003, len(pitches)
    )


@pytest.fixture(scope="module")
def spoken_and_written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("digits")
    random = np.random.default_rng(0)
    rows = []
    for number in range(448):
        label = int(random.integers(CLASSES))
        picture = Image.new("L", (16, 16))
        ImageDraw.Draw(picture).line((STROKES[label] + random.integers(-2, 3, 4)).tolist(), 255, 2)
        picture.save(folder / f"{number}.png")
        with wave.open(str(folder / f"{number}.wav"), "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes((32767 * word(label, 8000, random)).astype("<i2").tobytes())
        rows.append(
            {"image": f"{number}.png", "audio": f"{number}.wav", "label": label, "split": split_of(number, 320)}
        )
    write_table(folder / "av_digits.csv", rows)
    return folder


def test_pretraining_relates_sound_to_picture_and_the_benchmark_resumes(spoken_and_written, tmp_path, monkeypatch):
    results = learning.run(spoken_and_written, tmp_path, ["digits"], [0])
    ours, baseline = (result["scores"] for result in results)
    assert ours["matching, test"] > 0.7  # a quarter of the negatives show the same digit, so the most is 0.875
    assert ours["best picture, test"] > 0.9
    assert baseline["best picture, test"] > 1.5 / CLASSES
    assert f"| digits | matching, test | {100 * ours['matching, test']:.1f} |" in learning.table_of(results)
    monkeypatch.setattr(experiments.Trial, "table", lambda *_: pytest.fail("a finished experiment ran again"))
    assert learning.run(spoken_and_written, tmp_path, ["digits"], [0]) == results


@pytest.fixture(scope="module")
def talking_heads(tmp_path_factory):
    """Each clip has a still face of its own, in which a faint mouth opens when its word's note is high."""
    folder = tmp_path_factory.mktemp("heads")
    random = np.random.default_rng(0)
    rows = []
    for number in range(192):
        label = number % CLASSES
        face = np.asarray(Image.fromarray(random.integers(60, 180, (6, 6, 3), np.uint8)).resize((48, 48)))
        with VideoWriter(folder / f"{number}.mp4") as writer:
            writer.add_video("libx264", (48, 48), 16, qp="0", preset="ultrafast")
            writer.add_audio("aac", aac_coder="fast")
            for note in (1, *MELODIES[label], 1):
                frame = face.copy()
                frame[32:48, 16:32] += np.uint8(12 * (note - 1))
                writer.write_frame(frame)
            writer.write_sound(word(label, 44_100, random))
        rows.append({"video": f"{number}.mp4", "label": label, "split": split_of(number, 128)})
    return write_table(folder / "heads.csv", rows).path


def top1(data, run, **fields):
    fields |= {"num_frames": 4, "frame_height": 48, "frame_width": 48, "log_every": 100} | experiments.HERE
    return tvlt_fast.train("classify-tiny", data, run, save_every=1000, **fields).metrics["validation_top1"]


def test_classify_hears_a_word_beside_many_video_patches(talking_heads, tmp_path):
    assert top1(talking_heads, tmp_path, steps=100, motion_gain=1.0) > 0.9


def test_classify_reads_faint_lips_because_it_magnifies_motion(talking_heads, tmp_path):
    assert top1(talking_heads, tmp_path / "default", modality="video", steps=150) > 0.8
    assert top1(talking_heads, tmp_path / "plain", modality="video", steps=150, motion_gain=1.0) < 0.5


def test_the_manuals_table_is_that_of_the_result_file():
    root = Path(__file__).parents[1]
    table = learning.table_of(read_json_lines(root / "bench/results/learning.jsonl"))
    assert table in (root / "docs/learning.md").read_text()
