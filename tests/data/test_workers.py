"""What goes wrong in a worker is reported as what it is."""

import multiprocessing
import os
import signal

import pytest
import torch

from tests.data.support import batches, contents
from tvlt_fast.data.loading import row_decoder, workers
from tvlt_fast.data.loading.workers import Workers
from tvlt_fast.errors import DataError


@pytest.mark.parametrize("count", [0, 1])
@pytest.mark.parametrize("kind", [RuntimeError, OSError, KeyError])
def test_an_error_is_no_death_and_is_not_tried_again(tmp_path, count, kind):
    def work(_job):
        with (tmp_path / "tries").open("a") as file:
            file.write("x")
        raise kind("marshmallow.mp4")

    with pytest.raises(DataError, match=rf"^loading the data failed with {kind.__name__}: '?marshmallow\.mp4'?\n"):
        list(Workers(count).map(work, [0]))
    assert (tmp_path / "tries").read_text() == "x"


def test_an_error_on_one_file_skips_that_file(folder, monkeypatch):
    open_segment = row_decoder.OpenSegment
    monkeypatch.setattr(row_decoder, "OpenSegment", lambda row: 1 / 0 if "3.mkv" in row.video else open_segment(row))
    skipped = {failure for batch in batches(folder, 12, workers=1) for failure in batch.skipped}
    assert (str(folder / "3.mkv"), "reading it failed with ZeroDivisionError: division by zero") in skipped


def test_a_lack_of_memory_is_not_blamed_on_a_file(folder, monkeypatch):
    monkeypatch.setattr(row_decoder, "OpenSegment", lambda _row: bytes(2**60))
    with pytest.raises(DataError, match="memory ran out while"):
        next(batches(folder, 4))


def test_a_full_dev_shm_is_named(folder, monkeypatch):
    def full(_size):
        raise RuntimeError("unable to allocate shared memory(shm) for file </torch_1>: No space left on device (28)")

    monkeypatch.setattr(torch.UntypedStorage, "_new_shared", full)
    with pytest.raises(DataError, match=r"^/dev/shm is too small"):
        next(batches(folder, 4, workers=1))


def test_workers_that_keep_dying_name_the_signal(monkeypatch):
    monkeypatch.setattr(workers, "MAX_RESTARTS", 0)
    with pytest.raises(DataError, match="keep dying, the last of SIGKILL"):
        list(Workers(1).map(lambda _job: os.kill(os.getpid(), signal.SIGKILL), [0]))


def read_and_report_alarm(folder):
    loaded = contents(batches(folder, 4, workers=2))
    workers.still_alive()
    return loaded, signal.alarm(0)


def test_a_process_that_may_not_have_children_decodes_by_itself(folder):
    expected = contents(batches(folder, 4)), 0
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(read_and_report_alarm, [folder]) == expected
    loader = torch.utils.data.DataLoader([folder], None, num_workers=1, collate_fn=read_and_report_alarm)
    assert list(loader) == [expected]
