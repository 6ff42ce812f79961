"""Pretrain a tiny TVLT with Lightning, wholly in bf16, and save it.

python examples/lightning_module.py FOLDER
"""

import sys
from pathlib import Path

import lightning
import torch
from torch.utils.data import DataLoader

import tvlt_fast

CLIP_FIELDS = {"num_frames": 1, "window_samples": 16_000, "frame_height": 64, "frame_width": 64}


class Pretraining(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        losses = tvlt_fast.pretraining_losses(self.model, batch)
        self.log_dict(losses, batch_size=len(batch.clips))
        return losses["loss"]

    def validation_step(self, batch):
        loss = tvlt_fast.pretraining_losses(self.model, batch)["loss"]
        self.log("validation_loss", loss, batch_size=len(batch.clips))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def main(folder, data="demo"):
    torch.manual_seed(0)
    model = tvlt_fast.Tvlt.untrained(width=64, depth=2, heads=2, decoder_width=32, decoder_depth=1, decoder_heads=1)
    model.recipe |= CLIP_FIELDS
    training = tvlt_fast.ClipDataset(data, **CLIP_FIELDS)
    validation = tvlt_fast.ClipDataset(data, training=False, **CLIP_FIELDS)
    training_loader = DataLoader(training, batch_size=8, shuffle=True, collate_fn=tvlt_fast.collate)
    validation_loader = DataLoader(validation, batch_size=8, collate_fn=tvlt_fast.collate)

    module = Pretraining(model)
    trainer = lightning.Trainer(
        default_root_dir=folder, precision="bf16-true", devices=1, max_steps=16, limit_val_batches=1
    )
    (before,) = trainer.validate(module, validation_loader, verbose=False)
    trainer.fit(module, training_loader)
    (after,) = trainer.validate(module, validation_loader, verbose=False)
    model.save_pretrained(Path(folder) / "final")
    print(f"loss before {before['validation_loss']:.3f}, after {after['validation_loss']:.3f}")


if __name__ == "__main__":
    main(sys.argv[1])
