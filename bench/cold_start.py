"""Time a first use with empty caches: the trials and their compilations. The last line printed is JSON."""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable

import torch

from tvlt_fast import Predictor
from tvlt_fast.benchmark.workload import Workload
from tvlt_fast.ranks import pick_device
from tvlt_fast.recipes.recipe import Recipe


def first_call(what: str, device: torch.device) -> Callable[[], object]:
    if what == "step":
        return Workload(batch=4, ragged=True).our_step(device)
    predictor = Predictor(Recipe.load("pretrain", init="").build_task().model.to(device))
    return lambda: predictor(torch.zeros(8, 3, 224, 224, dtype=torch.uint8), torch.zeros(400_000))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.cold_start", description=__doc__)
    parser.add_argument("what", choices=["step", "predictor"])
    args = parser.parse_args()
    device = pick_device("cuda")
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TORCH_HOME=folder, TRITON_CACHE_DIR=folder)
        call = first_call(args.what, device)
        began = time.perf_counter()
        processor_began = sum(os.times()[:4])
        call()
        torch.cuda.synchronize()
        seconds = time.perf_counter() - began
        os.wait()  # for the trials' child, whose processor time counts only once it has ended
    print(json.dumps({"seconds": seconds, "processor_seconds": sum(os.times()[:4]) - processor_began}))


if __name__ == "__main__":
    main()
