"""Time a classifier's ONNX graph beside `Predictor`, and measure how much its explanations find.

    python -m bench.shipping RUN MODEL.onnx FILES... [--out FILE]

Each file is explained, and the model then loses the hottest tenth of its patches, or a random tenth. Times are
processor seconds on one thread, for the window that was explained.
"""

import argparse
import os
import statistics
import time
from pathlib import Path

import torch

import tvlt_fast
from tvlt_fast.models.tvlt import Planner

from .recording import append_results

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def timed(function, *arguments, **options):
    start = time.process_time()
    return function(*arguments, **options), time.process_time() - start


@torch.no_grad()
def probability_without(model, found, order):
    """The explained label's probability, once the tenth of the patches that is highest in `order` is left out."""
    video = None if found.frames is None else model.video_patches(found.frames[None])
    audio = None if found.mel is None else model.audio_patches(found.mel[None])
    sizes = [0 if patches is None else patches.ids.numel() for patches in (audio, video)]
    kept = (order < order.quantile(0.9))[None].split(sizes, 1)
    inputs = [patches and patches.where(keep) for patches, keep in zip((audio, video), kept, strict=True)]
    logits = model(plan=Planner(model.config, torch.device("cpu")).summary("classify", *inputs))
    return logits[0].softmax(0)[model.labels.index(found.label)].item()


def measure(model, predictor, session, file):
    found, explain_s = timed(tvlt_fast.explain, model, file, workers=0, precision="fp32")
    heat = torch.cat([each.flatten() for each in (found.audio_heat, found.video_heat) if each is not None])
    feed = {}
    waveform = None
    if found.frames is not None:
        feed |= {"frames": found.frames[None].numpy(), "frame_counts": [len(found.frames)]}
    if found.mel is not None:
        waveform = tvlt_fast.load_waveform(file, found.start, found.end)
        feed |= {"waveforms": waveform[None].numpy(), "sample_counts": [len(waveform)]}
    (logits,), onnx_s = timed(session.run, ["logits"], feed)
    own, predictor_s = timed(predictor, found.frames, waveform)
    return {
        "probability": own.softmax(0)[model.labels.index(found.label)].item(),
        "without_hottest": probability_without(model, found, heat),
        "without_random": probability_without(model, found, torch.rand_like(heat)),
        "explain_s": explain_s,
        "onnx_s": onnx_s,
        "predictor_s": predictor_s,
        "onnx_difference": (torch.from_numpy(logits[0]) - own).abs().max().item(),
    }


def main():
    import onnxruntime

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("graph")
    parser.add_argument("files", nargs="+")
    parser.add_argument("--out", type=Path, help="a JSON Lines file to add the results to")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(args.graph, options)
    model = tvlt_fast.Tvlt.from_pretrained(args.run).requires_grad_(False)
    predictor = tvlt_fast.Predictor(model)
    rows = [measure(model, predictor, session, file) for file in args.files]
    result = {"run": Path(args.run).name, "files": len(rows)}
    for name in rows[0]:
        summary = statistics.median if name.endswith("_s") else max if name == "onnx_difference" else statistics.mean
        result[f"{summary.__name__}_{name}"] = float(f"{summary(row[name] for row in rows):.3g}")
    append_results(args.out, [result])


if __name__ == "__main__":
    main()
