"""Export a classifier with torch.export and to ONNX, for any batch size, frame count and length of sound.

python examples/export.py FOLDER
"""

import sys
from pathlib import Path

import onnxruntime
import torch

import tvlt_fast

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
# With real weights: Tvlt.from_pretrained(run). Export on the CPU, where the graph holds only PyTorch's own ops.
model = tvlt_fast.Tvlt.untrained(["cat", "dog"], width=64, depth=2, heads=2, decoder_depth=0).eval()


def random_inputs(frames, mel_lengths):
    clips = len(mel_lengths)
    return {
        "video": torch.randint(256, (clips, frames, 3, 224, 224), dtype=torch.uint8),
        "mel": torch.rand(clips, max(mel_lengths), 128) * 2 - 1,  # from tvlt_kernels.log_mel, outside the graph
        "mel_lengths": torch.tensor(mel_lengths),
    }


free = torch.export.Dim.DYNAMIC
shapes = {"video": {0: free, 1: free}, "mel": {0: free, 1: free}, "mel_lengths": {0: free}}
program = torch.export.export(model, (), random_inputs(2, [100, 40]), dynamic_shapes=shapes)
torch.export.save(program, folder / "model.pt2")
torch.onnx.export(program, f=folder / "model.onnx", verbose=False)

inputs = random_inputs(3, [64, 0, 200])
session = onnxruntime.InferenceSession(folder / "model.onnx")
from_onnx = torch.from_numpy(session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})[0])
from_program = torch.export.load(folder / "model.pt2").module()(**inputs)
difference = (torch.stack([from_onnx, from_program]) - model(**inputs)).abs().max()
print(f"largest difference {difference:.1e}")
