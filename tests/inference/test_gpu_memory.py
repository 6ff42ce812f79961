"""Inference when the GPU's memory runs out, and on a GPU without bf16."""

import numpy as np
import pytest
import torch

import tvlt_fast
from tests import null_gpu
from tests.inference.support import HERE
from tvlt_fast.errors import OutOfMemory
from tvlt_fast.models.transformer import Transformer


@pytest.fixture
def room_for(monkeypatch):
    """Make the encoder run out of memory on more than so many tokens."""
    forward = Transformer.forward

    def limit(most):
        def limited(self, tokens, *others):
            if len(tokens) > most:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return forward(self, tokens, *others)

        monkeypatch.setattr(Transformer, "forward", limited)

    return limit


def test_halving_the_micro_batch_changes_no_answer(aligned, clips, room_for, caplog):
    files = [clips.with_name(f"{number:03}.mp4") for number in range(7)]
    expected = tvlt_fast.embed(aligned, files, **HERE).rows
    metrics = tvlt_fast.evaluate(aligned, clips, **HERE).metrics
    room_for(600)  # two clips
    got = tvlt_fast.embed(aligned, files, **HERE).rows
    np.testing.assert_allclose(*([row["embedding"] for row in rows] for rows in (got, expected)), atol=1e-5)
    assert caplog.text.count("The GPU's memory ran out") == 2
    assert tvlt_fast.evaluate(aligned, clips, **HERE).metrics == metrics


@pytest.mark.parametrize("function", [tvlt_fast.embed, tvlt_fast.evaluate])
def test_no_room_for_one_clip_is_an_error_with_advice(function, aligned, clips, room_for):
    room_for(100)
    with pytest.raises(OutOfMemory, match="--device cpu"):
        function(aligned, clips, micro_batch=2, **HERE)


def embed_at_base_width(data):
    """Return the rows, and the clips and the dtype of each batch that fitted."""
    model = tvlt_fast.Tvlt.untrained(depth=2, decoder_depth=0).cuda()
    batches = []

    def note(_model, _inputs, states):
        batches.append((len(states), torch.get_autocast_dtype("cuda")))

    model.register_forward_hook(note)
    return len(tvlt_fast.embed(model, data, workers=0).rows), batches


@null_gpu.marks[0]
@null_gpu.marks[1]
def test_a_small_gpu_without_bf16_takes_fewer_clips_in_fp16(clips):
    rows, batches = null_gpu.call(embed_at_base_width, clips, sm=75, NULL_GPU_MIB=1100)
    assert rows == 32
    assert 1 < max(size for size, _dtype in batches) < 32
    assert {dtype for _size, dtype in batches} == {torch.float16}
