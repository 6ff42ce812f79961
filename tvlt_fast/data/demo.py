"""`--data demo`: small video files, made on the spot, whose sound depends on their picture.

In each, a disc crosses from left to right. Its colour sets a tone's pitch, and its size the tone's loudness and pulse.
The ground takes four patterns in turn, which the captions name. Two things can only be heard: a whistle, whose pitch
gives the emotion and the sentiment, and a hum, which asks for the disc's size where its absence asks for the colour.
"""

import csv
from pathlib import Path

import filelock
import numpy as np

from .. import files
from ..media.encode import VideoWriter
from ..media.recent import cache_folder
from ..media.sound import SAMPLE_RATE

VERSION = 2  # raise it when the clips change, so that old copies are not reused
CLIPS = 256
FRAME_RATE = 8
SIZE = 96
COLOURS = {"red": (220, 50, 50), "green": (50, 200, 70), "blue": (60, 80, 230), "yellow": (230, 210, 50)}
PITCHES = {"red": 600, "green": 1100, "blue": 1900, "yellow": 3200}
RADII = {"small": 16, "large": 34}
PULSES = {"small": 9.0, "large": 1.5}
LOUDNESS = {"small": 0.02, "large": 0.4}
PATTERNS = {"plain": (0, 0), "striped": (1, 0), "barred": (0, 1), "checked": (1, 1)}  # waves down and across
SENTIMENTS = {"happy": 2, "sad": -2, "angry": -1, "fear": -1, "disgust": -2, "surprise": 1}
WHISTLES = dict(zip(SENTIMENTS, (5000, 6200, 7700, 9500, 11_800, 14_500), strict=True))
HUM = 200


def ensure_demo() -> Path:
    """Write the demo into the user's cache unless it is there, and return its manifest's path."""
    folder = cache_folder() / f"demo-{VERSION}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            with files.atomically(folder) as partial:
                write_demo(partial)
    return folder / "manifest.csv"


def write_demo(folder: Path, clips: int = CLIPS) -> None:
    folder.mkdir()
    rows = [_write_clip(folder, number) for number in range(clips)]
    with (folder / "manifest.csv").open("w", newline="") as file:
        manifest = csv.DictWriter(file, rows[0])
        manifest.writeheader()
        manifest.writerows(rows)


def _chord(hertz: float, spread: float, time: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Close tones, which fill several Mel bands."""
    pitches = hertz * random.uniform(0.99, 1.01) * np.linspace(1 - spread, 1 + spread, 5)[:, None]
    return np.sin((2 * np.pi * (pitches * time + random.random((5, 1)))).astype(np.float32)).mean(0)


def _write_clip(folder: Path, number: int) -> dict[str, object]:
    random = np.random.default_rng(number)
    colour = list(COLOURS)[number % 4]
    size = list(RADII)[number // 4 % 2]
    emotion = random.choice(list(SENTIMENTS), p=[0.25, 0.125, 0.125, 0.125, 0.125, 0.25])  # half of them positive
    asks_size = random.random() < 0.5
    patterns = random.permutation(list(PATTERNS))
    quarter = int(random.integers(2, 6))  # frames
    path = folder / f"{number:03}.mp4"
    with VideoWriter(path) as writer:
        writer.add_video("libx264", (SIZE, SIZE), FRAME_RATE, preset="veryfast", mbtree="0")  # mbtree is not repeatable
        writer.add_audio("aac", aac_coder="fast")
        lines, columns = np.mgrid[:SIZE, :SIZE]
        places = np.linspace(0.2 * SIZE, 0.8 * SIZE, 4 * quarter)
        for place, pattern in zip(places, patterns.repeat(quarter), strict=True):
            inside = np.hypot(lines - SIZE / 2, columns - place) < RADII[size]
            down, across = (
                np.cos(np.pi * waves * (axis // 12))
                for waves, axis in zip(PATTERNS[pattern], (lines, columns), strict=True)
            )
            ground = 0.35 + 0.3 * down * across * (pattern != "plain")
            writer.write_frame((np.where(inside, 1.0, ground)[..., None] * COLOURS[colour]).astype(np.uint8))
        time = np.arange(4 * quarter * SAMPLE_RATE // FRAME_RATE) / SAMPLE_RATE
        tone, whistle, hum = (
            _chord(hertz, spread, time, random)
            for hertz, spread in ((PITCHES[colour], 0.03), (WHISTLES[emotion], 0.08), (HUM, 0.6))
        )
        pulse = 0.7 + 0.3 * np.sin(2 * np.pi * (PULSES[size] * time + random.random()))
        noise = 0.002 * random.standard_normal(len(time))
        writer.write_sound(LOUDNESS[size] * tone * pulse + 0.3 * whistle + 0.3 * asks_size * hum + noise)
    stamps = [f"00:{at * quarter / FRAME_RATE:06.3f}" for at in range(5)]
    cues = (f"{stamps[at]} --> {stamps[at + 1]}\n{pattern} {size} {colour}\n" for at, pattern in enumerate(patterns))
    path.with_suffix(".vtt").write_text("\n".join(["WEBVTT\n", *cues]))
    return {
        "video": path.name,
        "text": f"a {size} {colour} disc, {emotion}",
        "label": colour,
        "split": "val" if number // 8 % 4 == 3 else "train",
        "sentiment": SENTIMENTS[emotion],
        **{name: int(name == emotion) for name in SENTIMENTS},
        "question_id": number,
        "question": f"what {'size' if asks_size else 'colour'} is the disc?",
        "choices": "|".join(random.permutation(list(RADII if asks_size else COLOURS))),
        "answer": size if asks_size else colour,
    }
