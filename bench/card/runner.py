"""Runs jobs in processes of their own, so that one that crashes or hangs costs only itself."""

import json
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .plan import Job
from .record import Record

ROOT = Path(__file__).parents[2]
WORTH_STARTING = 20  # seconds


class Runner:
    def __init__(
        self, record: Record, log: Path, minutes: float, save: Callable[[], None], cores: int, marks: Path
    ) -> None:
        """`marks` is a folder on this machine, for an empty file named after each job that has filled its caches."""
        self.marks = marks
        self.record = record
        self.log = log
        self.deadline = time.monotonic() + 60 * minutes
        self.save = save
        self.cores = cores
        self.failed: list[str] = []
        self.unfinished: list[str] = []
        self._lock = threading.Lock()

    def is_due(self, job: Job) -> bool:
        if job.is_kept:
            return not self.record.has(job.name)
        return not (self.marks / job.name).exists() and not (job.serves and self.record.has(job.serves))

    def run(self, jobs: list[Job]) -> None:
        at_once = min([self.cores, *(job.at_once for job in jobs)])
        with ThreadPoolExecutor(at_once) as threads:
            list(threads.map(self._run_one, jobs))

    def _run_one(self, job: Job) -> None:
        began = time.monotonic()
        left = self.deadline - began
        if job.skipped:
            outcome = {"skipped": job.skipped}
            messages = ""
        elif left < WORTH_STARTING:
            self.unfinished.append(job.name)
            return
        else:
            outcome, messages = self._outcome_of(job, min(left, 60 * job.minutes))
        seconds = time.monotonic() - began
        with self._lock:
            with self.log.open("a") as log:
                log.write(f"\n===== {job.name}\n{messages}")
            if "error" in outcome and time.monotonic() >= self.deadline:
                self.unfinished.append(job.name)
                return
            print(f"{job.name:44}{seconds:6.0f} s  {outcome.get('error') or outcome.get('skipped') or ''}", flush=True)
            if "error" in outcome:
                self.failed.append(job.name)
            if job.is_kept:
                self.record.content["jobs"][job.name] = outcome
                self.save()
            elif "result" in outcome:
                self.marks.mkdir(parents=True, exist_ok=True)
                (self.marks / job.name).touch()

    def _outcome_of(self, job: Job, seconds: float) -> tuple[dict, str]:
        paths = [str(ROOT), str(ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | job.environment | {"PYTHONPATH": os.pathsep.join(paths)}
        if not job.name.startswith("check"):
            excluded = [*filter(None, [os.environ.get("TVLT_EXCLUDE")]), *self.record.crashed_backends()]
            environment["TVLT_EXCLUDE"] = ",".join(excluded)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "errors": "replace"}
        with subprocess.Popen(job.command, cwd=ROOT, env=environment, start_new_session=True, **pipes) as process:
            try:
                out, messages = process.communicate(timeout=seconds)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                return {"error": f"it did not end within {seconds:.0f} s"}, "".join(process.communicate())
        if process.returncode:
            return {"error": f"it ended with status {process.returncode}; see the log"}, out + messages
        *lines, last = out.splitlines()
        return {"result": json.loads(last)}, "\n".join([*lines, messages])
