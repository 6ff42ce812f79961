"""Train a classifier with transformers' Trainer, and load the folder that it saves.

python examples/hugging_face_trainer.py FOLDER
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers

import tvlt_fast
from tvlt_kernels import log_mel

LABELS = ["blue", "green", "red", "yellow"]
CLIP_FIELDS = {"num_frames": 1, "window_samples": 16_000, "frame_height": 64, "frame_width": 64}


def collate(samples):
    """Make the dictionary of tensors that Trainer expects."""
    batch = tvlt_fast.collate(samples)
    return {
        "video": batch.video,
        "waveforms": batch.waveforms,
        "samples": torch.tensor([clip.samples for clip in batch.clips]),
        "labels": torch.tensor([LABELS.index(clip.cells["label"]) for clip in batch.clips]),
    }


class ClipTrainer(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        mel, mel_lengths = log_mel(inputs["waveforms"], inputs["samples"])
        logits = model(inputs["video"], mel, mel_lengths * (inputs["samples"].cpu() > 0))  # a clip may have no sound
        loss = F.cross_entropy(logits, inputs["labels"])
        return (loss, {"logits": logits}) if return_outputs else loss


def accuracy(predicted):
    return {"accuracy": (predicted.predictions.argmax(1) == predicted.label_ids).mean()}


def trainer_for(folder, data, steps):
    torch.manual_seed(0)
    # With real data, start from Tvlt.from_pretrained(weights, LABELS, decoder_depth=0).
    model = tvlt_fast.Tvlt.untrained(LABELS, width=64, depth=2, heads=2, decoder_depth=0, pooling="mean")
    model.recipe |= CLIP_FIELDS  # so that `predict` reads clips as training did
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        learning_rate=2e-3,
        bf16=torch.cuda.is_available(),
        remove_unused_columns=False,
        label_names=["labels"],
        ddp_find_unused_parameters=True,  # a classifier leaves the matching head idle
        report_to="tensorboard",
    )
    return ClipTrainer(
        model,
        arguments,
        data_collator=collate,
        train_dataset=tvlt_fast.ClipDataset(data, **CLIP_FIELDS),
        eval_dataset=tvlt_fast.ClipDataset(data, training=False, **CLIP_FIELDS),
        compute_metrics=accuracy,
        processing_class=tvlt_fast.ConfigWriter(model),  # puts config.json into every folder that is saved
    )


def main(folder, data="demo"):
    trainer = trainer_for(folder, data, steps=24)
    trainer.train()
    trainer.save_model(Path(folder) / "final")
    print(f"Trainer's accuracy {trainer.evaluate()['eval_accuracy']:.2f}")
    scores = tvlt_fast.evaluate(Path(folder) / "final", data, workers=0)
    print(f"the saved model's {scores.metrics['top1']:.2f}")


if __name__ == "__main__":
    main(sys.argv[1])
