"""A large step holds a few micro-batches, and its update is that of the whole batch."""

import dataclasses
import shutil
import weakref

import numpy as np
import PIL.Image
import pytest
import torch

from tests.data.support import SETTINGS, batches
from tests.media.support import cut_short, picture, write_video
from tests.tasks.support import rows_of, train, write_manifest
from tests.train.support import QUICK, cli, metrics, on_two_ranks, train_arguments
from tvlt_fast import Tvlt
from tvlt_fast.batch import Needs
from tvlt_fast.data.loading import jobs, row_decoder
from tvlt_fast.data.shards.prepare import prepare
from tvlt_fast.data.sources.source import open_source
from tvlt_fast.training import feed

LARGE = {"steps": 2, "batch": 40, "window_samples": 65_535, "adam_epsilon": 1e-4}


@pytest.fixture(scope="module")
def ragged(clips, tmp_path_factory):
    """Clips of many lengths, an image, and files that are mute, cut short or empty."""
    folder = tmp_path_factory.mktemp("ragged")
    for number in range(6):
        for suffix in ("mp4", "vtt"):
            shutil.copy(clips.with_name(f"00{number}.{suffix}"), folder)
    write_video(folder / "short.mkv", 0.3)
    write_video(folder / "mute.mp4", 1, audio=None)
    cut_short(write_video(folder / "cut.mp4", 6, muxer={"movflags": "faststart"}), 0.5)
    PIL.Image.fromarray(picture(3)).save(folder / "still.png")
    (folder / "empty.mp4").touch()
    return write_manifest(folder / "m.csv", [{"video": path} for path in sorted(folder.glob("*.[mp]*"))])


@pytest.mark.parametrize("needs", [Needs(), Needs(False, ("text",), text_required=True)], ids=["sound", "text"])
@pytest.mark.parametrize("prepared", [False, True])
def test_headers_foretell_the_decoded_clips(ragged, tmp_path, monkeypatch, needs, prepared):
    if prepared:
        prepare(open_source(ragged), ragged := tmp_path, SETTINGS, 0)
    decoded = list(batches(ragged, 24, needs=needs))
    if prepared:
        monkeypatch.setattr(row_decoder, "open_row", None)  # the index is enough
    headers = batches(ragged, 24, needs=needs, headers_only=True)
    for foretold, batch in zip(headers, decoded, strict=True):
        assert foretold.clips == [dataclasses.replace(clip, speech=()) for clip in batch.clips]
        assert foretold.frame_counts == batch.frame_counts


def assert_same_run(run, other):
    for row, expected in zip(metrics(run), metrics(other), strict=True):
        terms = [name for name in expected if name.endswith(("loss", "accuracy", "grad_norm"))]
        assert [row[term] for term in terms] == pytest.approx([expected[term] for term in terms], rel=1e-4)
    torch.testing.assert_close(*(Tvlt.from_pretrained(path).state_dict() for path in (run, other)), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("recipe", "fields"),
    [("pretrain", {}), ("pretrain", {"language": "text"}), ("retrieval", {}), ("classify", {})],
    ids=str,
)
def test_a_streamed_step_is_the_step_held_whole(ragged, tmp_path, monkeypatch, recipe, fields):
    rows = [row | {"label": at % 2} for at, row in enumerate(rows_of(ragged))]
    data = write_manifest(tmp_path / "m.csv", rows)
    monkeypatch.setattr(feed.Feed, "_read_again", None)  # these headers are all right
    streamed = train(f"{recipe}-tiny", data, tmp_path / "streamed", **QUICK | LARGE | fields, micro_batch=7)
    monkeypatch.setattr(feed, "HELD_WHOLE", 40)
    assert_same_run(streamed, train(f"{recipe}-tiny", data, tmp_path / "held", **QUICK | LARGE | fields))


def test_a_file_whose_header_misleads_is_not_counted_in_place_of_its_stand_in(ragged, tmp_path, monkeypatch):
    path = write_video(tmp_path / "not-numbers.mov", 0.2, audio="pcm_f32le", sound=lambda times: times * np.nan)
    (headers,) = batches(path, 1, headers_only=True)
    assert headers.skipped == []
    manifest = write_manifest(tmp_path / "m.csv", [*rows_of(ragged), {"video": path}])
    cli(*train_arguments(manifest, tmp_path / "one", **LARGE))
    assert str(path) in [row["file"] for row in metrics(tmp_path / "one", "skipped.jsonl")]
    on_two_ranks(train_arguments(manifest, tmp_path / "two", **LARGE, micro_batch=3, workers=1))
    monkeypatch.setattr(feed, "HELD_WHOLE", 40)
    cli(*train_arguments(manifest, tmp_path / "held", **LARGE))
    assert_same_run(tmp_path / "one", tmp_path / "held")
    assert_same_run(tmp_path / "two", tmp_path / "held")


def test_a_few_micro_batches_are_alive_whatever_the_batch(clips, tmp_path, monkeypatch):
    alive = weakref.WeakSet()
    most = []
    collate = jobs.stack_clips

    def counting(*arguments):
        batch = collate(*arguments)
        if batch.video.numel():
            alive.add(batch.video)
            most.append(len(alive))
        return batch

    monkeypatch.setattr(jobs, "stack_clips", counting)
    cli(*train_arguments(clips, tmp_path, steps=1, batch=48, micro_batch=2))
    assert len(most) >= 24
    assert max(most) <= 6
