"""The trainer's own fields, by subject. Each class's docstring is its heading in `train RECIPE --help`."""

import dataclasses
import math

from ..settings import Settings, setting


@dataclasses.dataclass(frozen=True)
class LengthSettings(Settings):
    """Start and length"""

    init: str = setting("", "weights to start from; empty or 'none' for a random start")
    steps: int = setting(200_000, "optimizer steps; raise it to extend a run", low=1)
    epochs: float = setting(0.0, "passes over the training rows, in place of steps", high=10**6, resumable=True)
    batch: int = setting(4096, "clips a step, over all GPUs", low=1, high=2**20)
    max_epochs: int = setting(0, "if not 0, less data lowers the steps and the batch, unless given", resumable=True)
    epoch_steps: int = setting(8, "with max_epochs: the fewest steps that make an epoch", low=1, resumable=True)
    seed: int = setting(0, "of the weights, the order, the windows, the masks and the negatives", high=2**63 - 1)


@dataclasses.dataclass(frozen=True)
class OptimizerSettings(Settings):
    """Optimizer"""

    optimizer: str = setting("adamw", "muon takes the blocks' matrices, and AdamW the rest", choices=("adamw", "muon"))
    learning_rate: float = setting(1e-5, "the peak learning rate")
    head_learning_rate: float = setting(0.0, "that of the classifier or matching head; 0 for the same")
    layer_decay: float = setting(1.0, "each block's rate, as a share of the next one's", low=0.01, high=1)
    freeze_encoder: bool = setting(False, "train only the head, as a probe")
    max_grad_norm: float = setting(0.0, "gradient clipping: the largest norm; 0 for none")
    weight_decay: float = setting(1e-3, "AdamW's decay, on matrices only")
    warmup_share: float = setting(0.0125, "the share of the steps over which the rate rises", high=1)
    schedule: str = setting("cosine", "how the rate then falls", choices=("cosine", "linear"))
    final_rate_share: float = setting(0.0, "the share of the peak rate that it falls to", high=1)
    beta2: float = setting(0.98, "AdamW's second beta; the first is 0.9", high=0.999_999)
    adam_epsilon: float = setting(1e-8, "AdamW's epsilon", low=1e-30)


@dataclasses.dataclass(frozen=True)
class AugmentationSettings(Settings):
    """Augmentation"""

    min_crop_area: float = setting(1.0, "random resized crop: the least share that is kept", low=0.05, high=1)
    flip: bool = setting(False, "mirror half of the clips; not for labels that tell left from right")
    gain_db: float = setting(0.0, "the most decibels by which a clip is made louder or quieter", high=60)
    time_warp: float = setting(
        0.0, "the most that each end of TVLT's log-Mel moves, as a share of its length; never over 0.1 s", high=0.4
    )
    formant_warp: float = setting(0.0, "the most that the envelope of TVLT's log-Mel is stretched; pitch stays", high=1)
    time_mask: float = setting(0.0, "SpecAugment: the most of a clip's length that is silenced", high=1)
    frequency_mask: float = setting(0.0, "SpecAugment: the most of the Mel scale that is removed", high=1)


@dataclasses.dataclass(frozen=True)
class ValidationSettings(Settings):
    """Validation, logs and checkpoints"""

    validation_share: float = setting(
        0.01, "the share of videos that a new run holds out where no split is given", high=0.5, resumable=True
    )
    stratify: bool = setting(False, "hold out that share of every class, and at least one video", resumable=True)
    fold: int = setting(-1, "hold out the rows with this number in the fold column; -1 for none", low=-1)
    group_by: str = setting("", "the column, such as speaker, whose groups a hold-out keeps whole; by default group")
    validation_rows: int = setting(5000, "the most rows that a validation scores", low=1)
    max_unreadable: float = setting(
        0.25, "stop once this share of the reads, and over 20 files, fail", high=1, resumable=True
    )
    max_bad_steps: int = setting(20, "stop after this many non-finite steps in a row", low=1, resumable=True)
    log_every: int = setting(10, "steps between rows of metrics", low=1, resumable=True)
    tracker: str = setting(
        "none", "also log to Weights & Biases or MLflow", choices=("none", "wandb", "mlflow"), resumable=True
    )
    save_every: int = setting(1000, "steps between checkpoints, each with a validation", low=1, resumable=True)
    keep: int = setting(3, "the latest checkpoints to keep, besides the best", low=2, resumable=True)
    patience: int = setting(0, "stop after so many validations with no new best, and keep the best", resumable=True)


@dataclasses.dataclass(frozen=True)
class HardwareSettings(Settings):
    """Hardware"""

    micro_batch: int = setting(0, "clips a GPU holds at once; 0 takes what `tune` found", resumable=True)
    untuned_micro_batch: int = setting(32, "the most that it holds until `tune` has run", low=1, resumable=True)
    precision: str = setting(
        "auto",
        "auto is bf16 on a GPU that has it, else fp16; fp32 on a CPU. int8 is for inference on a CPU",
        choices=("auto", "bf16", "fp16", "fp32", "int8"),
    )
    recompute: bool = setting(False, "activation checkpointing: less memory, for a second forward", resumable=True)
    device: str = setting("auto", "auto takes a GPU if there is one", choices=("auto", "cuda", "cpu"), resumable=True)
    workers: int = setting(-1, "loader processes a GPU; -1 shares out the cores", low=-1, high=1024, resumable=True)
    decoder: str = setting(
        "pyav",
        "of frames; auto takes DALI on a GPU if it matches PyAV and is faster",
        choices=("auto", "dali", "pyav"),
        resumable=True,
    )


SUBJECTS = LengthSettings, OptimizerSettings, AugmentationSettings, ValidationSettings, HardwareSettings


@dataclasses.dataclass(frozen=True)
class TrainSettings(HardwareSettings, ValidationSettings, AugmentationSettings, OptimizerSettings, LengthSettings):
    def get_lr(self, step: int, peak: float | None = None) -> float:
        """For steps counted from 0: a linear rise to `peak`, which by default is `learning_rate`, then a fall."""
        peak = self.learning_rate if peak is None else peak
        warmup = math.ceil(self.warmup_share * self.steps)
        if step < warmup:
            return peak * (step + 1) / warmup
        done = (step - warmup) / (self.steps - warmup)
        left = 1 - done if self.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
        return peak * (self.final_rate_share + (1 - self.final_rate_share) * left)
