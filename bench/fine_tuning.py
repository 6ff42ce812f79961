"""Fine-tuning a tiny TVLT on a folder of 100 generated clips: `python -m bench.fine_tuning OUT`.

A clip's class is the shape near its centre, drawn faintly and in any colour on a cluttered ground. Its sound says
nothing, and so is only something to overfit. The shifted test clips have the shape further from the centre.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import numpy as np

import tvlt_fast
from tvlt_fast.media.encode import VideoWriter
from tvlt_fast.media.sound import SAMPLE_RATE

SIZE = 112
SHAPES = ("lying", "standing", "rising", "falling")
CLIPS = {"num_frames": 1, "window_samples": 8191, "device": "cpu", "workers": 0}
FORMER = {"learning_rate": 1e-5, "head_learning_rate": 0.0, "layer_decay": 1.0, "weight_decay": 1e-3}
FORMER |= {"max_grad_norm": 0.0, "label_smoothing": 0.0, "classifier_pooler": True, "drop_path": 0.0}
UNAUGMENTED = {"min_crop_area": 1.0, "time_mask": 0.0, "frequency_mask": 0.0}
SETTINGS = {
    "defaults": {},
    "defaults without augmentation": UNAUGMENTED,
    "paper's settings, same batch and steps": FORMER | UNAUGMENTED,
    # Their 5,000 steps would take hours. These 30 see almost three times as many clips as the defaults do.
    "paper's settings, 30 steps of 256": FORMER | UNAUGMENTED | {"batch": 256, "steps": 30},
}


def write_clip(path: Path, shape: int, offset: float, random: np.random.Generator) -> None:
    """`offset` is the shape's distance from the centre, in pixels."""
    lines, columns = np.mgrid[:SIZE, :SIZE] - SIZE / 2
    direction = random.uniform(0, 2 * np.pi)
    lines = lines - offset * np.sin(direction)
    columns = columns - offset * np.cos(direction)
    angle = np.radians((0, 90, -45, 45)[shape] + random.uniform(-10, 10))
    along = columns * np.cos(angle) + lines * np.sin(angle)
    across = lines * np.cos(angle) - columns * np.sin(angle)
    is_inside = (abs(along) < random.uniform(25, 35)) & (abs(across) < random.uniform(5, 8))
    ground = random.uniform(50, 110, 3) + random.normal(0, 12, (14, 14, 3)).repeat(8, 0).repeat(8, 1)
    frame = (ground + is_inside[..., None] * random.uniform(50, 110, 3)).clip(0, 255).astype(np.uint8)
    times = np.arange(SAMPLE_RATE // 4) / SAMPLE_RATE
    path.parent.mkdir(parents=True, exist_ok=True)
    with VideoWriter(path) as writer:
        writer.add_video("libx264", (SIZE, SIZE), 4, preset="veryfast")
        writer.add_audio("flac")
        writer.write_frame(frame)
        writer.write_sound(0.2 * np.sin(2 * np.pi * random.uniform(200, 4000) * times))


def write_folder(folder: Path, clips: int, offsets: tuple[float, float], seed: int) -> Path:
    random = np.random.default_rng(seed)
    if not folder.exists():
        for number in range(clips):
            shape = number % len(SHAPES)
            write_clip(folder / SHAPES[shape] / f"{number:03}.mkv", shape, random.uniform(*offsets), random)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new folder for the clips and runs")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    out = arguments.out
    own = write_folder(out / "own", 100, (0, 3), seed=0)
    tests = {"top1": write_folder(out / "test", 200, (0, 3), seed=1)}
    tests["top1_shifted"] = write_folder(out / "shifted", 200, (8, 14), seed=2)
    unlabelled = write_folder(out / "unlabelled", 400, (0, 14), seed=3)
    start = out / "pretrained"
    tvlt_fast.train("pretrain-tiny", unlabelled, start, steps=400, matching_weight=0.0, save_every=400, **CLIPS)

    for number, (name, fields) in enumerate(SETTINGS.items()):
        results = []
        for seed in range(arguments.seeds):
            run = out / f"run-{number}-{seed}"
            began = time.perf_counter()
            tvlt_fast.train("classify", own, run, init=start, seed=seed, **CLIPS, **fields)
            result = {"seconds": time.perf_counter() - began}
            for column, folder in tests.items():
                result[column] = tvlt_fast.evaluate(run, folder, workers=0).metrics["top1"]
            results.append(result)
        means = {column: round(statistics.mean(result[column] for result in results), 3) for column in results[0]}
        print(json.dumps({"settings": name} | means), flush=True)


if __name__ == "__main__":
    main()
