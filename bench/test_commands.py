"""`predict`, `embed` and `search` from start to answer, and what a window of a long video costs.

The model is tiny, so that all else shows: starting, listing, decoding, batching and printing.
"""

import collections
import contextlib
import functools
import shutil
import subprocess
import sys
import time

import pytest

import tvlt_fast
from tvlt_fast.batch import SOUND, ClipSettings
from tvlt_fast.data.demo import write_demo
from tvlt_fast.data.loading.windows import WindowReader
from tvlt_fast.data.sources.source import open_source
from tvlt_fast.media.segment import consecutive_windows

from . import media

DEMO_CLIPS = 32  # of 1 to 2.5 s, at 96 x 96
SETTINGS = ClipSettings()
# A small process in between, as a child's peak memory starts from that of its parent.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands") / "demo"
    write_demo(folder, DEMO_CLIPS)
    return folder


@pytest.fixture(scope="module")
def runs(demo):
    """By the command that takes it. Each has the usual windows, and one frame of each."""
    trained = {}
    for command, recipe in {"predict": "classify-tiny", "search": "retrieval-tiny"}.items():
        trained[command] = demo.with_name(recipe)
        fields = {"steps": 1, "batch": 4, "window_samples": SETTINGS.window_samples, "workers": 0}
        tvlt_fast.train(recipe, data=demo / "manifest.csv", out=trained[command], **fields)
    return trained | {"embed": trained["search"]}


@pytest.fixture(scope="module")
def recording(demo):
    """A 360p video of so many minutes."""
    loop = media.write_loop(demo.with_name("loop.mp4"), 360)
    return functools.cache(lambda minutes: media.repeat(loop, demo.with_name(f"{minutes}.mp4"), 60 * minutes))


def run_command(benchmark, *arguments):
    """Its lines of output. The processor time and the peak memory, of any one of its processes, become notes."""
    command = [sys.executable, "-S", "-c", MEASURE, sys.executable, "-m", "tvlt_fast", *map(str, arguments)]
    *lines, usage = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    seconds, kib = map(float, usage.split())
    benchmark.extra_info["notes"] = [f"{seconds:.1f} s of CPU", f"{kib / 2**20:.2f} GiB resident"]
    return lines


@pytest.mark.parametrize("files", [1, 1000])
@pytest.mark.parametrize("command", ["predict", "embed", "search"])
def test_start_to_answer(command, files, runs, demo, timed, benchmark, tmp_path):
    for number in range(files):
        shutil.copy(demo / f"{number % DEMO_CLIPS:03}.mp4", tmp_path / f"{number:04}.mp4")
    inputs = ["--query", demo / "000.mp4", "--data", tmp_path] if command == "search" else [tmp_path]
    work = functools.partial(run_command, benchmark, command, runs[command], *inputs)
    lines = timed(
        work, f"{command}, {files:,} short {'file' if files == 1 else 'files'}", "tvlt-fast", rounds=3, warm_up=0
    )
    assert len(lines) == {"predict": 1 + files, "embed": files, "search": 1 + min(files, 10)}[command]


@pytest.mark.parametrize(("minutes", "stride"), [(6, None), (60, None), (6, 2)])
def test_a_long_recording(minutes, stride, runs, recording, timed, benchmark):
    flags = ["--windows", "--stride", stride] if stride else ["--windows"]
    work = functools.partial(run_command, benchmark, "predict", runs["predict"], recording(minutes), *flags)
    windows = len(consecutive_windows(0, 60 * minutes, SETTINGS.window_seconds, stride))
    group = f"predict {' '.join(map(str, flags))}, {minutes} minutes of 360p"
    assert len(timed(work, group, "tvlt-fast", items=(windows, "windows"), rounds=1, warm_up=0)) == 1 + windows


@pytest.mark.parametrize("overlap", [0, 0.5, 0.9])
def test_a_window(overlap, recording, timed, benchmark):
    """Decoding alone, in this process. Each contender's least processor time for a window becomes a note."""
    path = recording(2)
    stride = SETTINGS.window_seconds * (1 - overlap)
    windows = consecutive_windows(0, 120, SETTINGS.window_seconds, stride)
    cpu_seconds = collections.defaultdict(list)

    @contextlib.contextmanager
    def counted_as(name):
        began = time.process_time()
        yield
        cpu_seconds[name].append((time.process_time() - began) / len(windows))

    @counted_as("in one pass")
    def in_one_pass():
        reader = WindowReader(open_source(path), SETTINGS, SOUND, batch_size=32, stride=stride)
        return [clip.window for read in reader.batches(range(1), workers=0) for clip in read.batch.clips]

    @counted_as("by load_clip")
    def one_at_a_time():
        for start, end in windows:
            tvlt_fast.load_clip(path, start, end)

    group = f"every window of 2 minutes of 360p, {overlap:.0%} overlap"
    beside = {"load_clip for each window": one_at_a_time}
    read = timed(in_one_pass, group, "tvlt-fast", items=(len(windows), "windows"), rounds=3, warm_up=0, beside=beside)
    benchmark.extra_info["notes"] = [f"{1e3 * min(own):.0f} ms of CPU {name}" for name, own in cpu_seconds.items()]
    assert read == windows
