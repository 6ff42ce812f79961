"""A head on token features: for each 16 x 16 patch of each frame, whether a bright square covers it.

python examples/dense_head.py
"""

import torch
import torch.nn.functional as F

import tvlt_fast

torch.manual_seed(0)


def random_clips(count):
    """uint8 [clips, 2, 3, 224, 224], and the masks, [clips, 2, 14, 14]."""
    masks = torch.zeros(count, 2, 14, 14)
    for mask in masks.flatten(0, 1):
        top, left = torch.randint(9, (2,))
        mask[top : top + 6, left : left + 6] = 1
    noise = torch.randint(128, (count, 2, 3, 224, 224))
    return (noise + 100 * F.interpolate(masks, scale_factor=16)[:, :, None]).byte(), masks


# With real data, start from Tvlt.from_pretrained(weights).
encoder = tvlt_fast.Tvlt.untrained(width=64, depth=2, heads=2, decoder_depth=0).eval().requires_grad_(False)
head = torch.nn.Linear(2 * encoder.config.width, 1)
optimizer = torch.optim.AdamW(head.parameters(), lr=1e-2)


def loss_of(video, masks):
    features = encoder.encode(video, layers=[0])  # a silent video needs no Mel
    tokens = torch.cat([features.layers[0].video, features.video], -1)  # [clips, frames, 14, 14, 2 * width]
    return F.binary_cross_entropy_with_logits(head(tokens)[..., 0], masks)


held_out = random_clips(4)
before = loss_of(*held_out).item()
for _step in range(20):
    video, masks = random_clips(2)
    loss_of(video, masks).backward()
    optimizer.step()
    optimizer.zero_grad()
after = loss_of(*held_out).item()
print(f"loss before {before:.3f}, after {after:.3f}")
