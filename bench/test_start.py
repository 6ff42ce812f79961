"""What ten million rows add to the start of a run: reading them, holding some out, and recording them all."""

import itertools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
import pytest

from tvlt_fast.data.sources.source import open_source
from tvlt_fast.ranks import Ranks
from tvlt_fast.recipes.recipe import Recipe
from tvlt_fast.runs.start import RunStarter

from .support import DEVICE


@pytest.mark.parametrize("rows_a_video", [100, 1])
def test_starting_a_run_on_ten_million_rows(timed, tmp_path, rows_a_video):
    videos, parts = np.divmod(np.arange(10**7), rows_a_video)
    names = pc.binary_join_element_wise("videos/", pa.array(videos).cast(pa.string()), ".mp4", "")
    path = tmp_path / "manifest.parquet"
    pyarrow.parquet.write_table(pa.table({"video": names, "start": parts * 4.5, "end": parts * 4.5 + 12}), path)
    runs = (tmp_path / f"run-{number}" for number in itertools.count())

    def start():
        starter = RunStarter(next(runs), Recipe.load("pretrain"), open_source(path))
        starter.run.mkdir()
        held_out = starter.find_start(Ranks(DEVICE), accept_changed_data=False).is_validation.sum()
        starter.commit()
        return held_out

    held_out = timed(
        start, f"start of a run: 10 million rows, {rows_a_video} a video", "tvlt-fast", rounds=1, warm_up=0
    )
    assert held_out == 1000 * rows_a_video
