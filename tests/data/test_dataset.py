"""ClipDataset and collate, as a user's own loop takes them."""

import signal

import pytest
import torch
from torch.utils.data import DataLoader

from tests.data.support import batches, contents
from tests.media.support import numbers_of
from tvlt_fast import ClipDataset, TvltError, collate

FIELDS = {"num_frames": 2, "window_samples": 44_100}


def test_a_data_loader_gives_full_batches_with_true_negatives(folder, caplog):
    (batch,) = DataLoader(ClipDataset(folder, **FIELDS), batch_size=6, collate_fn=collate)
    assert (batch.video.shape, batch.waveforms.shape) == ((6, 2, 3, 224, 224), (6, 44_100))
    shown = [numbers_of(frames)[0] // 100 for frames in batch.video]
    assert shown[:5] == [0, 1, 2, 3, 4]
    assert all(shown[clip.partner] != shown[place] for place, clip in enumerate(batch.clips))
    assert {path for path, _ in batch.skipped} == {str(folder / "bad.mp4")}
    assert caplog.text.count("bad.mp4") == 1


@pytest.mark.parametrize("workers", [0, 1])
def test_each_epoch_draws_anew_and_torchs_seed_repeats_it(folder, workers):
    loader = DataLoader(ClipDataset(folder, **FIELDS), batch_size=3, collate_fn=collate, num_workers=workers)
    torch.manual_seed(1)
    first = contents(loader)
    assert contents(loader) != first
    torch.manual_seed(1)
    assert contents(loader) == first


def test_outside_training_clips_are_fixed_and_a_bad_row_is_left_out(folder):
    loader = DataLoader(ClipDataset(folder, training=False, **FIELDS), batch_size=4, collate_fn=collate)
    assert [clip[0] for clip in contents(loader)] == [0, 1, 2, 3, 4]
    assert contents(loader) == contents(loader)


def test_one_video_is_never_its_own_negative(folder):
    dataset = ClipDataset(folder / "0.mkv", **FIELDS)
    assert [clip.partner for clip in collate([dataset[0], dataset[-1]]).clips] == [None, None]
    with pytest.raises(IndexError):
        dataset[1]


def test_its_batches_are_the_trainers_on_any_number_of_ranks(folder):
    dataset = ClipDataset(folder, **FIELDS)
    expected = contents(batches(folder, 14))[6:]
    assert contents(dataset.batches(4, epoch=1, workers=0)) == expected
    shares = [contents(dataset.batches(2, epoch=1, workers=0, rank=rank, world_size=2)) for rank in range(2)]
    assert shares == [expected[:4], expected[4:]]


def test_training_takes_only_the_train_split(clips):
    sizes = [len(ClipDataset(clips, **options)) for options in ({}, {"training": False}, {"split": "all"})]
    assert sizes == [24, 8, 32]
    with pytest.raises(TvltError, match="no field frames"):
        ClipDataset(clips, frames=3)


def test_our_workers_leave_the_programs_sigchld_handler(folder):
    def handler(*_):
        pass

    earlier = signal.signal(signal.SIGCHLD, handler)
    try:
        assert len(list(ClipDataset(folder, **FIELDS).batches(6, workers=1))) == 1
        assert signal.getsignal(signal.SIGCHLD) is handler
    finally:
        signal.signal(signal.SIGCHLD, earlier)
