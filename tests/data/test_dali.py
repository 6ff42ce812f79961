"""The real DALI graph: on VP9 anywhere, and on H.264 and HEVC too where there is a GPU."""

import builtins
import io
import json
import logging
import threading

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.support import CPU, SETTINGS, batches, contents
from tests.kernels.support import DEVICE, needs_gpu
from tests.media.support import numbers_of, picture, write_video
from tests.media.test_bad_files import textured, with_damaged_frame
from tests.media.test_picture import with_clean_aperture
from tests.train.support import cli
from tvlt_fast.batch import ClipSettings
from tvlt_fast.data.loading import decoders
from tvlt_fast.data.sources.source import open_source
from tvlt_fast.media import dali
from tvlt_fast.media.container import Container
from tvlt_fast.media.frames import read_frames
from tvlt_fast.media.picture import SQUARE

VP9 = {"codec": "libvpx-vp9", "audio": "libopus", "sample_rate": 48_000, "deadline": "realtime", "cpu-used": "8"}
KINDS = {"vp9": VP9, "h264": {"bf": "3"}, "hevc": {"codec": "libx265", "x265-params": "open-gop=0:log-level=none"}}


@pytest.fixture(scope="module")
def decoder():
    pytest.importorskip("nvidia.dali", reason="DALI is not installed")
    return dali.DaliDecoder(DEVICE, SQUARE)


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dali")
    for name, options in KINDS.items():
        write_video(folder / f"{name}.mp4", seconds=30, size=(320, 240), **options | {"audio": None})
    return folder


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    for video in range(3):
        write_video(folder / f"{video}.webm", draw=lambda number, video=video: picture(100 * video + number), **VP9)
    write_video(folder / "3.mp4", pixels="yuv444p")
    return folder


def both_ways(path, times, bt709=False):
    with Container(path) as file:
        return dali.pack(file, times, SQUARE, dali.GPU_CODECS, bt709), read_frames(file, times)


times = st.lists(st.floats(0, 29.9), min_size=1, max_size=8).map(sorted)


@pytest.mark.parametrize("name", ["vp9", *(pytest.param(name, marks=needs_gpu) for name in ("h264", "hevc"))])
@given(times=times)
def test_both_decoders_give_the_same_frames(decoder, videos, name, times):
    packed, expected = both_ways(videos / f"{name}.mp4", [times[0], *times])
    frames = decoder.frames([packed])[0].cpu().numpy()
    assert numbers_of(frames) == numbers_of(expected)
    assert np.abs(frames.astype(int) - expected).mean() < 2


@pytest.mark.parametrize("name", ["h264", "hevc"])
@given(times=times)
def test_reordered_frames_have_the_numbers_that_dali_is_asked_for(videos, name, times):
    """DALI decodes these codecs on a GPU only, so here FFmpeg reads the files that DALI would be given."""
    packed, expected = both_ways(videos / f"{name}.mp4", times)
    with av.open(io.BytesIO(packed.video)) as file:
        frames = list(file.decode(video=0))
    period = 410 / 10_240  # 0.04 s, in whole ticks of these videos' clock
    steady = [period * number + frames[0].time for number in range(len(frames))]
    assert [frame.time for frame in frames] == pytest.approx(steady, abs=2e-3)
    wide = np.stack([frames[number].to_ndarray(format="rgb24", width=298, height=224) for number in packed.numbers])
    found = numbers_of(wide[:, :, 37:261].transpose(0, 3, 1, 2))
    assert found == numbers_of(expected)


@pytest.mark.parametrize(("matrix", "tag"), [("itu601", 6), ("itu709", 1)])
@pytest.mark.parametrize("levels", ["mpeg", "jpeg"])
def test_rotation_colour_matrix_and_range_match(decoder, tmp_path, matrix, tag, levels):
    with av.open(tmp_path / "a.mp4", "w") as file:
        stream = file.add_stream("libvpx-vp9", 10, width=320, height=240)
        stream.codec_context.colorspace, stream.codec_context.color_range = tag, 1 if levels == "mpeg" else 2
        stream.set_display_rotation(90)
        frame = av.VideoFrame.from_ndarray(picture(5, 320, 240))
        file.mux(stream.encode(frame.reformat(format="yuv420p", dst_colorspace=matrix, dst_color_range=levels.upper())))
        file.mux(stream.encode(None))
    packed, expected = both_ways(tmp_path / "a.mp4", [0.0], bt709=True)
    assert packed.orientation.transposed
    assert np.abs(decoder.frames([packed])[0].cpu().numpy().astype(int) - expected).mean() < 2
    if tag == 1:
        with pytest.raises(dali.Unfit, match="colour matrix"):
            both_ways(tmp_path / "a.mp4", [0.0])


@pytest.mark.usefixtures("decoder")
@pytest.mark.parametrize("workers", [0, 1])
def test_the_loader_mixes_both_decoders_and_says_why_once(mixed, caplog, workers):
    with caplog.at_level(logging.INFO, "tvlt_fast"):
        loaded = list(batches(mixed, 12, decoder="dali", workers=workers, device=DEVICE))
    expected = list(batches(mixed, 12))
    assert {batch.video.device.type for batch in loaded} == {DEVICE.type}
    assert contents(batch.to(CPU) for batch in loaded) == contents(expected)
    assert 0 < (loaded[0].video.cpu().float() - expected[0].video).abs().mean() < 3
    assert len(caplog.messages) == 2
    assert caplog.messages[0].startswith("Decoding vp9 with DALI")
    assert caplog.messages[1].startswith("Decoding some files with PyAV: DALI")


@pytest.mark.usefixtures("decoder")
def test_what_dali_refuses_mid_run_goes_to_pyav(mixed, caplog, monkeypatch):
    stream, remux = batches(mixed, 60, decoder="dali"), dali._remux
    first = next(stream)
    monkeypatch.setattr(dali, "_remux", lambda file, run: (b"not a video" * 99, remux(file, run)[1]))
    assert contents([first, *stream]) == contents(batches(mixed, 60))
    assert sum("DALI failed" in message for message in caplog.messages) == 1
    assert "from now on" in caplog.messages[-1]


@pytest.mark.usefixtures("decoder")
def test_a_decoder_with_other_pixels_is_not_chosen(mixed, caplog, monkeypatch):
    frames = dali.DaliDecoder.frames
    monkeypatch.setattr(dali.DaliDecoder, "frames", lambda *given: [clip.flip(1) for clip in frames(*given)])
    assert not decoders.choose_decoder("dali", open_source(mixed), SETTINGS, CPU, 0)
    assert "Decoding with PyAV: DALI's vp9 frames differ by" in caplog.text


@pytest.mark.usefixtures("decoder")
@pytest.mark.parametrize(("pyav_seconds", "chosen"), [(1e-6, False), (1e3, True)])
def test_auto_takes_dali_only_if_it_is_faster(mixed, monkeypatch, pyav_seconds, chosen):
    sample, on_cpu = decoders._Sample, dali.DaliDecoder
    monkeypatch.setattr(
        decoders,
        "_Sample",
        type("Timed", (sample,), {"__init__": lambda self, *given: sample.__init__(self, *given[:3], pyav_seconds)}),
    )
    monkeypatch.setattr(dali, "DaliDecoder", lambda _device, canvas, to_host: on_cpu(CPU, canvas))
    card = type(CPU)("cuda", 0)
    assert bool(decoders.choose_decoder("auto", open_source(mixed), SETTINGS, card, 0)) == chosen


def test_without_dali_pyav_decodes_and_the_reason_is_given(mixed, caplog, monkeypatch):
    real = builtins.__import__
    monkeypatch.setattr(builtins, "__import__", lambda name, *rest: real(name.replace("nvidia.dali", "absent"), *rest))
    assert contents(batches(mixed, 4, decoder="dali")) == contents(batches(mixed, 4))
    assert caplog.messages == ["Decoding with PyAV: DALI is not installed (see docs/data.md)"]


def test_what_only_pyav_reads_rightly_is_not_given_to_dali(tmp_path):
    def as_hlg(writer):
        writer.video.codec_context.color_trc = 18

    unfit = {
        write_video(tmp_path / "hdr.mp4", prepare=as_hlg): "HDR",
        with_clean_aperture(write_video(tmp_path / "clap.mp4"), 96, 96, 0, 0): "crop",
        write_video(tmp_path / "refresh.mp4", **{"x264-params": "intra-refresh=1:bframes=0:scenecut=0"}): "clean start",
    }
    for path, reason in unfit.items():
        with pytest.raises(dali.Unfit, match=reason):
            both_ways(path, [0.0, 2.5])


@pytest.mark.parametrize("name", ["h264", "hevc"])
@pytest.mark.parametrize("part", [(0, 0.1), (0.4, 0.6), (0.5, 1)], ids=["start", "middle", "end"])
def test_a_frame_with_lost_bytes_is_not_given_to_dali(tmp_path, name, part):
    path = write_video(tmp_path / "a.mp4", 2, draw=textured, **KINDS[name] | {"audio": None})
    both_ways(path, [0.9])
    with Container(with_damaged_frame(path, 1, *part)) as file, pytest.raises(dali.Unfit, match="looks damaged"):
        dali.pack(file, [0.9], SQUARE, dali.GPU_CODECS, bt709=False)


@pytest.mark.usefixtures("decoder")
def test_a_vp9_frame_that_pyav_refuses_is_skipped_under_dali_too(tmp_path):
    for name in ("a", "b"):
        write_video(tmp_path / f"{name}.mp4", 1, draw=textured, **VP9)
    with_damaged_frame(tmp_path / "b.mp4", 1, 0, 1)
    (batch,) = batches(tmp_path, 2, training=False, shuffled=False, decoder=decoders.DaliCodecs(("vp9",)))
    assert ([clip.row for clip in batch.clips], [path for path, _ in batch.skipped]) == ([0], [str(tmp_path / "b.mp4")])


@pytest.mark.usefixtures("decoder")
def test_dali_decodes_the_next_batches_while_the_trainer_has_this_one(mixed, monkeypatch):
    frames = dali.DaliDecoder.frames
    threads = []
    third_is_decoded = threading.Event()

    def watched(self, clips):
        decoded = frames(self, clips)
        threads.append(threading.current_thread())
        if len(threads) == 3:
            third_is_decoded.set()
        return decoded

    monkeypatch.setattr(dali.DaliDecoder, "frames", watched)
    stream = batches(mixed, 40, decoder=decoders.DaliCodecs(("vp9",)))
    next(stream)
    assert third_is_decoded.wait(60)
    stream.close()
    assert threading.current_thread() not in threads
    assert not any(thread.is_alive() for thread in threads)


@pytest.mark.usefixtures("decoder")
def test_a_resumed_run_keeps_its_decoder_and_the_default_is_pyav(mixed, tmp_path, monkeypatch):
    def codecs_after(run, *flags):
        cli("train", "pretrain-tiny", "--data", mixed, "--out", tmp_path / run, "--batch", 2, "--workers", 0, *flags)
        return json.loads((tmp_path / run / "run.json").read_text())["dali"]["codecs"]

    assert codecs_after("default", "--steps", 1) == []
    assert codecs_after("run", "--steps", 1, "--decoder", "dali") == ["vp9"]
    monkeypatch.setattr(decoders, "MAX_DIFFERENCE", -1)  # a new probe would now choose PyAV
    assert codecs_after("run", "--steps", 2, "--decoder", "dali") == ["vp9"]
    assert codecs_after("run", "--steps", 3, "--decoder", "pyav") == []


@pytest.mark.usefixtures("decoder")
@pytest.mark.parametrize("workers", [0, 1])
def test_prepare_can_decode_with_dali(mixed, tmp_path, workers):
    for name in ("dali", "pyav"):
        cli("prepare", mixed, "--out", tmp_path / name, "--decoder", name, "--workers", workers)
    settings = {"settings": ClipSettings(), "training": False, "shuffled": False}
    (by_dali,), (by_pyav,) = (batches(tmp_path / name, 4, **settings) for name in ("dali", "pyav"))
    assert contents([by_dali]) == contents([by_pyav])
    differences = (by_dali.video.float() - by_pyav.video).abs().mean((1, 2, 3, 4))
    assert 0 < differences[:3].min() <= differences.max() < 3
    assert differences[3] == 0  # H.264 in 4:4:4 is left to PyAV
