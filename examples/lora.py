"""Fine-tune a classifier with PEFT's LoRA, merge the adapters, and save a plain model.

python examples/lora.py FOLDER
"""

import sys
from pathlib import Path

import peft
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import tvlt_fast

torch.manual_seed(0)
dataset = tvlt_fast.ClipDataset("demo", num_frames=1, window_samples=16_000)
batches = list(DataLoader(dataset, batch_size=16, shuffle=True, collate_fn=tvlt_fast.collate))
labels = sorted({clip.cells["label"] for batch in batches for clip in batch.clips})

# With real data, start from Tvlt.from_pretrained(weights, labels, decoder_depth=0).
model = tvlt_fast.Tvlt.untrained(labels, width=64, depth=2, heads=2, decoder_depth=0, audio_patch="2x128")
config = peft.LoraConfig(r=8, target_modules=["qkv", "projection", "up", "down"], modules_to_save=["classifier"])
tuned = peft.get_peft_model(model, config).train()
optimizer = torch.optim.AdamW([param for param in tuned.parameters() if param.requires_grad], lr=3e-3)


def loss_of(model, batch):
    targets = torch.tensor([labels.index(clip.cells["label"]) for clip in batch.clips])
    return F.cross_entropy(model(batch.video, batch.mel(), batch.mel_lengths), targets)


before = loss_of(tuned, batches[0]).item()
for step in range(60):
    loss_of(tuned, batches[step % len(batches)]).backward()
    optimizer.step()
    optimizer.zero_grad()

folder = Path(sys.argv[1]) / "merged"
tuned.merge_and_unload().save_pretrained(folder)  # plain layers again, which run on the fused ops
after = loss_of(tvlt_fast.Tvlt.from_pretrained(folder), batches[0]).item()
print(f"loss before {before:.3f}, after {after:.3f}")
