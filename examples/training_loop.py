"""Pretrain a tiny TVLT in a plain PyTorch loop: `python examples/training_loop.py OUT [--data SOURCE]`."""

import argparse

import torch
from torch.utils.data import DataLoader

import tvlt_fast


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", help="a folder for the weights")
    parser.add_argument("--data", default="demo", help="a folder of videos, a manifest or shards")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()

    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    config = tvlt_fast.TvltConfig(width=64, depth=2, heads=2, decoder_width=32, decoder_depth=1, decoder_heads=1)
    model = tvlt_fast.Tvlt(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)

    dataset = tvlt_fast.ClipDataset(args.data, num_frames=2, window_samples=65_535)
    loader = DataLoader(
        dataset,
        batch_size=8,
        shuffle=True,
        num_workers=args.workers,
        collate_fn=tvlt_fast.collate,
        pin_memory=device.type == "cuda",
    )

    for epoch in range(args.epochs):
        total = torch.zeros((), device=device)
        for batch in loader:
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                losses = tvlt_fast.pretraining_losses(model, batch)
            losses["loss"].backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            total += losses["loss"].detach()
        print(f"epoch {epoch + 1}: loss {total.item() / len(loader):.4f}")

    model.save_pretrained(args.out)


if __name__ == "__main__":  # from Python 3.14 on, the loader's workers import this file
    main()
