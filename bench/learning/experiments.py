"""Each experiment trains as a user would, with the recipe's defaults, and scores the last step's weights.

The only fields given describe the data or the budget. They are the same for every seed.
"""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import tvlt_fast
from tvlt_fast import files
from tvlt_fast.recipes.recipe import Recipe
from tvlt_fast.tasks.alignment import project_clips

from . import baselines
from .tables import Row, Table, same_label, write_table

VIT_TINY = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
HERE = {"device": "cpu", "workers": 0}  # so that this process's time is all the time
QUIET = {"save_every": 10**6, "log_every": 10}  # with one validation, at the end
GRID_FRAMES = {"num_frames": 4, "frame_height": 96, "frame_width": 96}
LIPS = {"modality": "video", "epochs": 8} | GRID_FRAMES
DIGIT_FRAMES = {"num_frames": 1, "frame_height": 64, "frame_width": 64}
WHOLE_SENTENCE = {"num_frames": 8, "window_samples": 136_000}
Scores = dict[str, float]


@dataclasses.dataclass
class Trial:
    """One seed of one experiment."""

    data: Path
    out: Path
    seed: int
    seconds: list[float] = dataclasses.field(default_factory=list)  # the processor time of each of its trainings

    def table(self, name: str) -> Table:
        return Table(self.data / f"{name}.csv")

    def folder(self, name: str) -> Path:
        return self.out / f"{name}-seed-{self.seed}"

    def train(self, name: str, recipe: str, table: Table, **fields: Any) -> Path:
        """Train a run and time it, decoding included. A run that was cut short starts again, to be timed whole."""
        run = self.folder(name)
        timing = run.with_suffix(".seconds")
        if not timing.exists():
            files.remove(run)
            start = time.process_time()
            tvlt_fast.train(recipe, table.path, run, seed=self.seed, **HERE | QUIET | fields)
            files.write_text(timing, str(time.process_time() - start))
        self.seconds.append(float(timing.read_text()))
        return run


def score(run: Path, table: Table, metric: str, split: str | None = "test") -> float:
    return tvlt_fast.evaluate(run, table.path, split, **HERE).metrics[metric]


def splits_of(table: Table) -> list[list[Row]]:
    return [table.rows(split) for split in ("train", "val", "test")]


def esc10(trial: Trial) -> Scores:
    table = trial.table("esc10")
    scores = {}
    for fold in range(1, 6):
        run = trial.train(f"esc10-fold-{fold}", "classify", table, init=VIT_TINY, fold=fold, epochs=14)
        scores[f"fold {fold}"] = score(run, table, "top1", None)
    return {"top1": statistics.fmean(scores.values())} | scores


def esc10_baseline(trial: Trial) -> Scores:
    rows = trial.table("esc10").rows()
    folds = [[row for row in rows if int(row["fold"]) == fold] for fold in range(1, 6)]
    accuracies = []
    for fold in range(5):
        test, val, *train = folds[fold:] + folds[:fold]
        accuracies.append(
            baselines.logistic_regression(baselines.mel_statistics, [*itertools.chain(*train)], val, test)
        )
    return {"top1": statistics.fmean(accuracies)}


def classifier(name: str, table_name: str, **fields: Any) -> Callable[[Trial], Scores]:
    def experiment(trial: Trial) -> Scores:
        table = trial.table(table_name)
        return {"top1": score(trial.train(name, "classify", table, init=VIT_TINY, **fields), table, "top1")}

    return experiment


def linear_baseline(table_name: str, features: baselines.Features) -> Callable[[Trial], Scores]:
    return lambda trial: {"top1": baselines.logistic_regression(features, *splits_of(trial.table(table_name)))}


def pretrained_on_digits(trial: Trial) -> Path:
    """The table's labels are never read in pretraining."""
    return trial.train("digits", "pretrain-fast-tiny", trial.table("av_digits"), epochs=22, **DIGIT_FRAMES)


def digits(trial: Trial) -> Scores:
    table = trial.table("av_digits")
    run = pretrained_on_digits(trial)
    scores = {}
    for split in ("val", "test"):
        scores[f"matching, {split}"] = score(run, table, "matching_accuracy", split)
        scores[f"best picture, {split}"] = same_label(table.rows(split), _cosines(run, table, split).argmax(1))
    return scores


@torch.no_grad()
def _cosines(run: Path, table: Table, split: str) -> Tensor:
    """Return [sounds, pictures], by the contrastive head."""
    model = tvlt_fast.Tvlt.from_pretrained(run)
    dataset = tvlt_fast.ClipDataset(table.path, split, training=False, **model.clip_fields)
    loader = torch.utils.data.DataLoader(dataset, 100, collate_fn=tvlt_fast.collate)
    sounds, pictures = map(torch.cat, zip(*(project_clips(model, batch) for batch in loader), strict=True))
    return sounds @ pictures.T


def digits_baseline(trial: Trial) -> Scores:
    table = trial.table("av_digits")
    towers = baselines.TwoTowers(table.rows("train"), trial.seed)
    scores = {}
    pairs = {}
    for split in ("val", "test"):
        cosines = towers.cosines(table.rows(split))
        order = torch.randperm(len(cosines))
        own_and_other = torch.cat([cosines.diag(), cosines[order, order.roll(1)]])
        pairs[split] = own_and_other, torch.arange(2 * len(cosines)) < len(cosines)
        scores[f"matching, {split}"] = baselines.thresholded(*pairs[split], *pairs["val"])
        scores[f"best picture, {split}"] = same_label(table.rows(split), cosines.argmax(1))
    return scores


def questions(trial: Trial) -> Scores:
    table = trial.table("av_digits_vqa")
    start = pretrained_on_digits(trial)
    trial.seconds.clear()
    run = trial.train("questions", "vqa-tiny", table, init=start, epochs=12, **DIGIT_FRAMES)
    return {"accuracy": score(run, table, "accuracy")}


def questions_baseline(trial: Trial) -> Scores:
    towers = baselines.TwoTowers(trial.table("av_digits").rows("train"), trial.seed)
    _train, val, test = splits_of(trial.table("av_digits_vqa"))
    pairs = [
        (towers.cosines(rows).diag(), torch.tensor([row["answer"] == "yes" for row in rows])) for rows in (test, val)
    ]
    return {"accuracy": baselines.thresholded(*pairs[0], *pairs[1])}


def few_labels(trial: Trial) -> Scores:
    """Classify the spoken digits from a tenth of their labels, with and without the pretraining that saw none."""
    train, val, test = splits_of(trial.table("fsdd"))
    table = write_table(trial.out / "fsdd-tenth.csv", train[::10] + val + test)
    starts = {"pretrained": pretrained_on_digits(trial), "from scratch": "none"}
    trial.seconds.clear()
    scores = {}
    for name, init in starts.items():
        run = trial.train(f"few-labels-{name.replace(' ', '-')}", "classify-tiny", table, init=init, epochs=30)
        scores |= {f"{name}, {split}": score(run, table, "top1", split) for split in ("val", "test")}
    return scores


def sibling(recipe: str, metric: str, **fields: Any) -> Callable[[Trial], Scores]:
    """Pretrain on GRID's sentences. The score on as many training rows tells a fault from a lack of data."""

    def experiment(trial: Trial) -> Scores:
        table = trial.table("grid_sentences")
        run = trial.train("-".join([recipe, *map(str, fields.values())]), recipe, table, **fields)
        seen = [row | {"split": "test"} for row in table.rows("train")[: len(table.rows("test"))]]
        seen_table = write_table(trial.out / "grid-seen.csv", seen)
        return {f"{metric}, test": score(run, table, metric), f"{metric}, train": score(run, seen_table, metric)}

    return experiment


def vatt_baseline(**fields: Any) -> Callable[[Trial], Scores]:
    """Regress the words on the very frames that `vatt-tiny` is scored on, and on how they differ from their mean."""

    def pixels(table: Table, split: str) -> Tensor:
        settings = dataclasses.asdict(Recipe.load("vatt-tiny", **fields).clips)
        dataset = tvlt_fast.ClipDataset(table.path, split, training=False, **settings)
        frames = tvlt_fast.collate([dataset[row] for row in range(len(dataset))]).video.float().mean(2)
        return torch.cat([frames, frames - frames.mean(1, keepdim=True)], 1).flatten(1)

    def experiment(trial: Trial) -> Scores:
        table = trial.table("grid_sentences")
        train, test = ((pixels(table, split), table.rows(split)) for split in ("train", "test"))
        return {"r10, test": baselines.ridge_recall(*train, *test)}

    return experiment


@dataclasses.dataclass(frozen=True)
class Experiment:
    table: str
    ours: Callable[[Trial], Scores]
    baseline: Callable[[Trial], Scores] | None = None
    baseline_is_seeded: bool = False


EXPERIMENTS = {
    "esc10": Experiment("esc10", esc10, esc10_baseline),
    "fsdd": Experiment("fsdd", classifier("fsdd", "fsdd", epochs=9), linear_baseline("fsdd", baselines.mel_statistics)),
    "grid": Experiment(
        "grid_digits",
        classifier("grid", "grid_digits", epochs=5, **GRID_FRAMES),
        linear_baseline("grid_digits", baselines.mel_statistics),
    ),
    "lips": Experiment(
        "grid_digits", classifier("lips", "grid_digits", **LIPS), linear_baseline("grid_digits", baselines.mouth_pixels)
    ),
    "lips-merged": Experiment("grid_digits", classifier("lips-merged", "grid_digits", merge_threshold=6, **LIPS)),
    "digits": Experiment("av_digits", digits, digits_baseline, baseline_is_seeded=True),
    "questions": Experiment("av_digits_vqa", questions, questions_baseline, baseline_is_seeded=True),
    "few-labels": Experiment("fsdd", few_labels),
    "vatt": Experiment("grid_sentences", sibling("vatt-tiny", "r10"), vatt_baseline()),
    "vatt-long": Experiment(
        "grid_sentences", sibling("vatt-tiny", "r10", epochs=30, **WHOLE_SENTENCE), vatt_baseline(**WHOLE_SENTENCE)
    ),
    "merlot": Experiment("grid_sentences", sibling("merlot-tiny", "pairwise_accuracy", epochs=15)),
    "reserve": Experiment("grid_sentences", sibling("reserve-tiny", "loss", epochs=15)),
}
