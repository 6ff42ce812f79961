"""What the jobs do, each in a process of its own. The last line printed is the result, as JSON."""

import argparse
import contextlib
import dataclasses
import json
import tempfile
from pathlib import Path

import pytest
import torch
from torch._inductor.runtime.cache_dir_utils import cache_dir

from tvlt_fast.benchmark.workload import Workload
from tvlt_fast.ranks import pick_device
from tvlt_kernels.backend.measure import synchronised_clock, training_work
from tvlt_kernels.backend.op import OPS, Draw, Op, Problem
from tvlt_kernels.backend.requirements import architecture
from tvlt_kernels.backend.scoring import Score, Scorer
from tvlt_kernels.backend.trial import Trial, refusals

from .. import resources
from ..baselines import Peer

PROFILED_STEPS = 3
TOY_TOKENS = 6
TOY_VARIANTS = {
    "add_layer_norm": (32,),
    "add_layer_norm_folded": (32,),
    "attention": (16, "short", "even"),
    "masked_mse": (1, 128, 16, 16, 4),
    "mlp": (32, 64, "gelu"),
    "norm_gradient": (32,),
    "patch_embedding": (1, 128, 16, 16, 4, 32),
    "unmask": (32,),
}


class Work:
    def __init__(self, tiny: bool) -> None:
        self.tiny = tiny
        self.device = pick_device()
        # Without the tests' help, the interpreter gets bfloat16 wrong.
        self.dtype = torch.bfloat16 if self.device.type == "cuda" else torch.float32

    def compile(self, share: str, shares: str) -> int:
        names = ["unmask"] if self.tiny else resources.triton_ops()
        part = slice(int(share), None, int(shares))
        return len(resources.compile_ops(architecture(self.device), torch.bfloat16, names, True, part))

    def compile_peer(self, model: str, attention: str, ragged: str, batch: str, neighbours: str) -> None:
        """Fills torch.compile's cache. Many do so at once, so each may run out of memory once its graphs are built."""
        if self.device.type == "cuda":
            torch.cuda.set_per_process_memory_fraction(0.8 / int(neighbours))
        workload = self._workload(ragged, int(batch))
        with contextlib.suppress(torch.OutOfMemoryError):
            Peer(model, attention=attention).step(workload, self.device)()
        # Inductor tuned these while the others shared the GPU. The timed run must choose its own.
        for tuned in Path(cache_dir()).rglob("*.best_config"):
            tuned.unlink(missing_ok=True)

    def check(self, op_name: str, backend_name: str) -> dict:
        scores = {}
        for label, trial in self._trials(op_name).items():
            backend = trial.op.backend(backend_name)
            configs = backend.default_configs(trial.problem.variant, architecture(self.device))
            refusal = refusals(trial.op, trial.problem)[backend_name]
            score = Score(refusal=refusal) if refusal else trial.scorer.score(backend_name, configs)
            scores[label] = dataclasses.asdict(score)
        return scores

    def run_kernels(self) -> int:
        """Every kernel's defaults, on sizes that fill no tile, for compute-sanitizer to watch."""
        runs = 0
        for trial in [trial for name in OPS for trial in self._trials(name).values()]:
            op = trial.op
            variant, device, dtype = trial.problem[:3]
            for backend in op.backends:
                if backend.route == "kernel" and not refusals(op, trial.problem)[backend.name]:
                    function = backend.configured(backend.default_configs(variant, architecture(device)))
                    for arguments in op.examples(Draw(device, dtype), variant, TOY_TOKENS if self.tiny else 403):
                        training_work(op.observed(function), arguments)()
                    runs += 1
        synchronised_clock()
        return runs

    def race(self, op_name: str, index: str | None = None) -> dict:
        """On each base variant, or on that of this index."""
        races = {}
        for label, trial in self._trials(op_name).items():
            variants = trial.op.base_variants
            if trial.problem.variant in (variants if index is None else [variants[int(index)]]):
                races[label] = dataclasses.asdict(trial.run(scope="tune")) | {"sweep": trial.sweep}
        return races

    def profile(self, ragged: str) -> dict:
        """Each kernel's share of our step; on a CPU, each operator's."""
        step = self._workload(ragged).our_step(self.device)
        for _warm_up in range(3):
            step()
        began = synchronised_clock()
        for _step in range(PROFILED_STEPS):
            step()
        step_ms = 1e3 * (synchronised_clock() - began) / PROFILED_STEPS
        with torch.profiler.profile() as profile:
            for _step in range(PROFILED_STEPS):
                step()
            synchronised_clock()
        on_gpu = self.device.type == "cuda"
        rows = []
        for event in profile.key_averages():
            if not event.is_user_annotation and (event.device_type.name == "CUDA") == on_gpu:
                microseconds = event.self_device_time_total if on_gpu else event.self_cpu_time_total
                row = {"launches": event.count / PROFILED_STEPS, "ms": microseconds / 1e3 / PROFILED_STEPS}
                rows.append({"kernel": event.key[:100]} | row)
        rows.sort(key=lambda row: -row["ms"])
        totals = {name: sum(row[name] for row in rows) for name in ("launches", "ms")}
        return {"step_ms": step_ms, "kernels": rows[:40]} | totals

    def benchmarks(self, file: str, cases: str) -> dict:
        """A contender that fails costs only its own row."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "benchmarks.json")
            status = pytest.main([file, "-q", "--tb=short", f"--matching={cases}", f"--benchmark-json={path}"])
            if not path.exists():
                raise SystemExit(f"no benchmark of {file} ran")
            rows = [
                {"group": entry["group"], "seconds": entry["stats"]["median"]} | entry["extra_info"]
                for entry in json.loads(path.read_bytes())["benchmarks"]
            ]
        return {"rows": [row for row in rows if not row.get("failed")], "all_passed": status == pytest.ExitCode.OK}

    def _workload(self, ragged: str, batch: int = 32) -> Workload:
        is_ragged = bool(int(ragged))
        return Workload(2, 1, 64, is_ragged, tiny=True) if self.tiny else Workload(batch, ragged=is_ragged)

    def _trials(self, op_name: str) -> dict[str, Trial]:
        op: Op = OPS[op_name]
        if self.tiny:
            toy_variants = (TOY_VARIANTS.get(op_name, ()),)
            op = dataclasses.replace(
                op, base_variants=toy_variants, other_variants=(), hard_examples=lambda _draw, _variant: []
            )
        dtype = op.dtype or self.dtype
        tokens = TOY_TOKENS if self.tiny else None
        problems = [Problem(variant, self.device, dtype) for variant in (*op.base_variants, *op.other_variants)]
        return {op.label(problem): Trial(Scorer(op, problem, tokens), tokens) for problem in problems}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("job")
    parser.add_argument("arguments", nargs="*")
    args = parser.parse_args()
    result = getattr(Work(args.tiny), args.job.replace("-", "_"))(*args.arguments)
    print("\n" + json.dumps(result))


if __name__ == "__main__":
    main()
