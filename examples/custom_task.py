"""A task of your own on our trainer: tell whether a clip's sound has been made quieter, beside matching.

python examples/custom_task.py FOLDER
"""

import dataclasses
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

import tvlt_fast
import tvlt_kernels
from tvlt_fast.tasks.matching import Matching


@dataclasses.dataclass(frozen=True)
class VolumeSettings(tvlt_fast.Settings):
    """Each field becomes one of the recipe's."""

    gain: float = tvlt_fast.setting(0.1, "what the quieter clips' sound is multiplied by", high=1)


class Volume(tvlt_fast.Objective):
    """It returns sums. The trainer divides them by the step's clips, however those are split up."""

    def __init__(self, model, gain):
        self.model = model
        self.gain = gain
        self.loss_weights = {"volume_loss": 1.0, "volume_accuracy": 0.0}

    def losses(self, batch, ranks):
        # `clip.random` follows the run's seed, so a resumed run makes the same choices.
        choices = [clip.random("volume").random() < 0.5 for clip in batch.clips]
        is_quiet = tvlt_kernels.to_device(torch.tensor(choices), batch.waveforms.device)  # without waiting for the GPU
        waveforms = batch.waveforms * torch.where(is_quiet, self.gain, 1.0)[:, None]
        mel, mel_lengths = tvlt_kernels.log_mel(waveforms, [clip.samples for clip in batch.clips])
        logits = self.model(mel=mel, mel_lengths=mel_lengths)[:, 0].float()
        return {
            "volume_loss": F.binary_cross_entropy_with_logits(logits, is_quiet.float(), reduction="sum"),
            "volume_accuracy": ((logits > 0) == is_quiet).sum(),
        }


def build(model, settings, _clips):
    """With no evaluator given, validation and `evaluate` report the objectives' terms."""
    return tvlt_fast.Task(model, [Volume(model, settings.gain), Matching(model, weight=0.1)])


def labels_of(_settings, _rows):
    """The model gets a classifier with one output for each."""
    return ["quiet"]


if __name__ == "__main__":
    tvlt_fast.register_task("volume", tvlt_fast.TaskSpec(build, VolumeSettings, labels_of=labels_of))
    run = Path(sys.argv[1]) / "volume"
    rows = []
    tvlt_fast.train("retrieval-tiny", "demo", run, task="volume", gain=0.01, steps=40, report=rows.append)
    after = tvlt_fast.evaluate(run, "demo").metrics["volume_loss"]
    print(f"loss before {rows[0]['volume_loss']:.3f}, after {after:.3f}")
