"""Feeding the model: clips a second on one core, from files and from shards, and with DALI on a GPU."""

import ctypes
import functools
import gc
import itertools
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
import pytest
import torch
import torch.nn.functional as F

from tvlt_fast import MediaError, load_clip, load_waveform
from tvlt_fast.batch import ClipSettings
from tvlt_fast.data.loading.loader import load_batches
from tvlt_fast.data.loading.workers import Workers
from tvlt_fast.data.shards.prepare import prepare
from tvlt_fast.data.sources.source import open_source

from . import media
from .support import DEVICE, by_librosa, needs_gpu

SETTINGS = ClipSettings()
CLIPS = 4  # in each timed round


@pytest.fixture(scope="session")
def video(tmp_path_factory):
    """A folder that holds one video of this height and length."""
    loop = functools.cache(lambda height: media.write_loop(tmp_path_factory.mktemp("loop") / "loop.mp4", height))
    return functools.cache(
        lambda height, seconds: media.repeat(loop(height), tmp_path_factory.mktemp("video") / "video.mp4", seconds)
    )


@pytest.fixture(scope="session")
def shards(video, tmp_path_factory):
    @functools.cache
    def prepared(height, seconds):
        prepare(open_source(video(height, seconds)), out := tmp_path_factory.mktemp("shards"), SETTINGS, 0)
        return out

    return prepared


@pytest.fixture(autouse=True)
def _one_core():
    threads = torch.get_num_threads()
    cores = os.sched_getaffinity(0)
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
    os.sched_setaffinity(0, cores)


def use_cores(count):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])


def our_batches(source, size=CLIPS, workers=0, decoder="pyav"):
    spans = (range(at, at + size) for at in itertools.count(0, size))
    options = {"seed": 0, "training": True, "workers": workers, "device": DEVICE, "decoder": decoder}
    return load_batches(open_source(source), spans, SETTINGS, cache_bytes=0, **options)  # time decoding


def authors_batches(path, seconds):
    """decord, a second video for the negative, and librosa. It is lent our window of sound, as theirs is slower."""
    decord = pytest.importorskip("decord", reason="decord is not installed")
    random = np.random.default_rng(0)

    def frames(start):
        reader = decord.VideoReader(str(path), num_threads=1)
        times = start + np.arange(SETTINGS.num_frames) * SETTINGS.window_seconds / SETTINGS.num_frames
        whole = torch.from_numpy(reader.get_batch((times * reader.get_avg_fps()).astype(int)).asnumpy())
        square = whole.narrow(2, (whole.shape[2] - whole.shape[1]) // 2, whole.shape[1]).permute(0, 3, 1, 2)
        return F.interpolate(square, 224, mode="bicubic", antialias=True) / 127.5 - 1

    def sample():
        start, other = random.uniform(0, seconds - SETTINGS.window_seconds, 2)
        waveform = load_waveform(path, start, start + SETTINGS.window_seconds)
        return frames(start), frames(other), by_librosa(waveform[None])

    return (torch.utils.data.default_collate([sample() for _ in range(CLIPS)]) for _ in itertools.count())


@pytest.mark.parametrize(("height", "seconds"), [(360, 15), (360, 3600), (1080, 15), (1080, 3600)])
def test_clips_a_core(timed, video, shards, height, seconds):
    others = {"decord + librosa, with log-Mel": authors_batches(video(height, seconds), seconds)}
    if seconds == 15:  # a clip's cost in a shard does not depend on its source's length
        others["tvlt-fast shards"] = our_batches(shards(height, seconds))
    batches = our_batches(video(height, seconds))
    use_cores(1)
    timed(
        lambda: next(batches),
        f"loader, one core: {height}p, {seconds} s long",
        "tvlt-fast files",
        items=(CLIPS, "clips"),
        rounds=3 if height == 1080 else 15 if seconds == 15 else 6,
        warm_up=1,
        beside={name: functools.partial(next, other) for name, other in others.items()},
    )


@pytest.mark.parametrize("start", [2, 3582])
def test_a_late_window_beside_an_early_one(timed, video, start):
    path = video(360, 3600)
    clip = timed(
        lambda: load_clip(path, start, start + 11.9), "load_clip: 360p, 3600 s long", f"tvlt-fast at {start} s"
    )
    assert clip.frames.float().std() > 10


@needs_gpu
@pytest.mark.parametrize("decoder", ["dali", "pyav"])
@pytest.mark.parametrize("height", [360, 1080])
def test_nvdec_beside_four_cores(timed, video, height, decoder):
    pytest.importorskip("nvidia.dali", reason="DALI is not installed")
    path = video(height, 60)
    use_cores(4)
    batches = our_batches(path, workers=3, decoder=decoder)
    contender = "tvlt-fast DALI" if decoder == "dali" else "PyAV"
    work = lambda: list(itertools.islice(batches, 12))  # noqa: E731 (twice what the workers hold ready)
    timed(work, f"loader, four cores: {height}p", contender, items=(12 * CLIPS, "clips"), rounds=3)


def memory_mib(field):
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) / 1024


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_opening_ten_million_rows(timed, benchmark, tmp_path, suffix):
    rows = np.arange(10**7)
    path = tmp_path / f"manifest.{suffix}"
    names = pc.binary_join_element_wise("videos/", pa.array(rows // 100).cast(pa.string()), ".mp4", "")
    table = pa.table({"video": names, "start": rows % 100 * 4.5, "end": rows % 100 * 4.5 + 12})
    (pyarrow.csv.write_csv if suffix == "csv" else pyarrow.parquet.write_table)(table, path)
    manifest = timed(lambda: open_source(path), "manifest: 10 million rows", f"tvlt-fast {suffix}", rounds=3, warm_up=0)

    def copied_by_a_worker(_job):
        before = memory_mib("Private_Dirty")
        assert all(manifest.segment(row).end for row in range(0, len(manifest), 500))
        return memory_mib("Private_Dirty") - before

    (copied,) = Workers(1).map(copied_by_a_worker, [0])
    benchmark.extra_info["notes"] = [f"a worker copies {copied:.0f} MiB of {manifest.table.nbytes / 2**20:.0f}"]


def allocated_kib():
    """What malloc has given out and not got back. The resident size varies by more than a slow leak adds."""

    class MallocInfo(ctypes.Structure):
        _fields_ = (("fields", ctypes.c_size_t * 10),)

    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = MallocInfo
    gc.collect()
    fields = mallinfo2().fields
    return (fields[4] + fields[7]) / 1024  # hblkhd and uordblks: in mappings of their own, and on the heap


def test_memory_and_open_files_over_ten_thousand_decodes(timed, benchmark, video, tmp_path):
    good = video(360, 15)
    cut = tmp_path / "cut.mp4"
    text = tmp_path / "text.mp4"
    cut.write_bytes(good.read_bytes()[:100_000])
    text.write_text("not a video")

    def decode(count):
        for path, start in itertools.islice(itertools.cycle([(good, 5), (cut, 10), (text, 0), (good, 99)]), count):
            try:
                load_clip(path, start, start + 0.1, 1)
            except MediaError:
                continue
        return allocated_kib(), len(os.listdir("/proc/self/fd"))

    before = decode(400)
    after = timed(lambda: decode(10_000), "10,000 decodes, three in four failing", "tvlt-fast", rounds=1, warm_up=0)
    benchmark.extra_info["notes"] = [f"heap {after[0] - before[0]:+.0f} KiB, open files {after[1] - before[1]:+}"]
