"""`--data demo`: small video files, made on the spot, whose sound depends on their picture.

Each shows a disc on a tinted ground. Its colour sets the pitch of a tone, and its size the tone's pulse rate.
"""

import csv
from pathlib import Path

import filelock
import numpy as np
import torch

from .. import files
from ..media.encode import VideoWriter
from ..media.sound import SAMPLE_RATE

VERSION = 1  # raise it when the clips change, so that old copies are not reused
CLIPS, FRAME_RATE, SIZE = 128, 8, 96
COLOURS = {"red": (220, 50, 50), "green": (50, 200, 70), "blue": (60, 80, 230), "yellow": (230, 210, 50)}
PITCHES = {"red": 250, "green": 900, "blue": 2800, "yellow": 7000}
RADII, PULSES = {"small": 16, "large": 34}, {"small": 6.0, "large": 1.5}


def ensure_demo() -> Path:
    """The demo's manifest, in the user's cache."""
    folder = Path(torch.hub.get_dir()).parent / "tvlt_fast" / f"demo-{VERSION}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            with files.atomically(folder) as partial:
                write_demo(partial)
    return folder / "manifest.csv"


def write_demo(folder: Path, clips: int = CLIPS) -> None:
    folder.mkdir()
    with (folder / "manifest.csv").open("w", newline="") as file:
        manifest = csv.writer(file)
        manifest.writerow(["video", "text", "label", "split"])
        for number in range(clips):
            colour, size = list(COLOURS)[number % 4], list(RADII)[number // 4 % 2]
            name = f"{number:03}.mp4"
            _write_clip(folder / name, colour, size, np.random.default_rng(number))
            manifest.writerow([name, f"a {size} {colour} disc", colour, "val" if number // 8 % 4 == 3 else "train"])


def _write_clip(path: Path, colour: str, size: str, random: np.random.Generator) -> None:
    frames = int(random.integers(FRAME_RATE, 3 * FRAME_RATE))
    first, last = random.uniform(0.3 * SIZE, 0.7 * SIZE, (2, 2))
    rows, columns = np.mgrid[:SIZE, :SIZE]
    with VideoWriter(path) as writer:
        writer.add_video("libx264", (SIZE, SIZE), FRAME_RATE, preset="veryfast")
        writer.add_audio("aac", aac_coder="fast")
        for row, column in np.linspace(first, last, frames):
            inside = np.hypot(rows - row, columns - column) < RADII[size]
            writer.write_frame((np.where(inside[..., None], 1.0, 0.45) * COLOURS[colour]).astype(np.uint8))
        time = np.arange(frames * SAMPLE_RATE // FRAME_RATE) / SAMPLE_RATE
        tone = np.sin(2 * np.pi * PITCHES[colour] * random.uniform(0.97, 1.03) * time)
        pulse = 0.55 + 0.45 * np.sin(2 * np.pi * (PULSES[size] * time + random.random()))
        writer.write_sound(0.3 * tone * pulse + 0.002 * random.standard_normal(len(time)))
