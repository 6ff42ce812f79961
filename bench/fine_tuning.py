"""Fine-tuning a tiny TVLT on a folder of 100 generated clips: `python -m bench.fine_tuning OUT`.

A clip's class is the direction of the stripes on a disc, drawn in any colour on a noisy ground. Its sound says nothing,
and so is only something to overfit. In the folder the camera hardly moves; in the shifted test clips it has.
The encoder is first trained on other stripes, in place of a pretrained model. This data was chosen after other
generated sets showed no gain from augmentation.

The result file has a line for the machine, and then one for each of the settings.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import cpuinfo
import numpy as np
import torch

import tvlt_fast
from tvlt_fast import files
from tvlt_fast.cli.doctor import versions
from tvlt_fast.media.encode import VideoWriter
from tvlt_fast.media.sound import SAMPLE_RATE

RESULT_FILE = Path(__file__).with_name("results") / "fine-tuning.jsonl"
SIZE = 112
Waves = tuple[float, float]  # of the stripes in 8 pixels, down and across
CLASSES = ((1, 0), (0, 1), (1, 1), (1, -1))
PRETRAINING_CLASSES = ((0.9, 0.3), (0.2, 1.2), (0.8, -0.6))
STILL = (0, 0.5)  # the least and most pixels by which the camera has moved
MOVED = (2, 6)

CLIPS = {"num_frames": 1, "window_samples": 8191, "device": "cpu", "workers": 0}
PAPER = {"learning_rate": 1e-5, "head_learning_rate": 0.0, "layer_decay": 1.0, "weight_decay": 1e-3}
PAPER |= {"max_grad_norm": 0.0, "label_smoothing": 0.0, "classifier_pooler": True, "drop_path": 0.0}
UNAUGMENTED = {"min_crop_area": 1.0, "time_mask": 0.0, "frequency_mask": 0.0}
SETTINGS = {
    "defaults": {},
    "defaults without augmentation": UNAUGMENTED,
    "the paper's settings, at the defaults' batch and steps": PAPER | UNAUGMENTED,
    # 5,000 such steps would take hours. These see twice as many clips as the defaults do.
    "the paper's settings, 22 steps of 256": PAPER | UNAUGMENTED | {"batch": 256, "steps": 22},
}


def write_clip(path: Path, waves: Waves, offset: float, random: np.random.Generator) -> None:
    direction = random.uniform(0, 2 * np.pi)
    lines, columns = np.mgrid[:SIZE, :SIZE] - SIZE / 2
    lines = lines - offset * np.sin(direction)
    columns = columns - offset * np.cos(direction)
    is_inside = np.hypot(lines, columns) < random.uniform(25, 40)
    stripes = is_inside * np.cos(2 * np.pi * (waves[0] * lines + waves[1] * columns) / 8)
    ground = random.normal(128, 20, (SIZE // 4, SIZE // 4, 3)).repeat(4, 0).repeat(4, 1)
    frame = ground + stripes[..., None] * random.uniform(20, 80, 3)
    times = np.arange(SAMPLE_RATE // 4) / SAMPLE_RATE
    path.parent.mkdir(parents=True, exist_ok=True)
    with VideoWriter(path) as writer:
        writer.add_video("libx264", (SIZE, SIZE), 4, preset="veryfast")
        writer.add_audio("flac")
        writer.write_frame(frame.clip(0, 255).astype(np.uint8))
        writer.write_sound(0.2 * np.sin(2 * np.pi * random.uniform(200, 4000) * times))


def write_folder(folder: Path, clips: int, classes: tuple[Waves, ...], offsets: tuple[float, float], seed: int) -> Path:
    random = np.random.default_rng(seed)
    for number in range(clips):
        label = number % len(classes)
        write_clip(folder / f"class-{label}" / f"{number:03}.mkv", classes[label], random.uniform(*offsets), random)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new folder for the clips and runs")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--result", type=Path, default=RESULT_FILE, help="the JSON Lines file to write")
    arguments = parser.parse_args()
    out = arguments.out
    if out.exists():
        parser.error(f"{out} exists already")
    own = write_folder(out / "own", 100, CLASSES, STILL, seed=0)
    tests = {"top1": write_folder(out / "test", 200, CLASSES, STILL, seed=1)}
    tests["top1_shifted"] = write_folder(out / "shifted", 200, CLASSES, MOVED, seed=2)
    other = write_folder(out / "other", 300, PRETRAINING_CLASSES, MOVED, seed=3)
    start = tvlt_fast.train("classify-tiny", other, out / "pretrained", **CLIPS, **UNAUGMENTED).run

    lines = [{"cpu": cpuinfo.get_cpu_info().get("brand_raw"), "versions": versions(torch.device("cpu"))}]
    for number, (name, fields) in enumerate(SETTINGS.items()):
        results = []
        for seed in range(arguments.seeds):
            run = out / f"run-{number}-{seed}"
            began = time.process_time()
            tvlt_fast.train("classify", own, run, init=start, seed=seed, **CLIPS, **fields)
            result = {"cpu_seconds": time.process_time() - began}
            for column, folder in tests.items():
                result[column] = tvlt_fast.evaluate(run, folder, workers=0).metrics["top1"]
            results.append(result)
        by_seed = {column: [round(result[column], 3) for result in results] for column in results[0]}
        means = {column: round(statistics.mean(values), 3) for column, values in by_seed.items()}
        lines.append({"settings": name} | means | {"by_seed": by_seed})
        print(json.dumps(lines[-1]), flush=True)
    files.write_text(arguments.result, files.json_lines(lines))


if __name__ == "__main__":
    main()
