import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.models.support import SMALL, as_released, random_yardstick
from tvlt_fast import Tvlt, TvltConfig
from tvlt_fast.models.tvlt.motion import ORDINARY_MOTION, magnify_motion
from tvlt_fast.recipes.recipe import Recipe


@given(size=st.floats(0.001, 0.2), max_gain=st.floats(1, 10), frames=st.integers(2, 5))
def test_changes_grow_towards_ordinary_motion_and_never_shrink(size, max_gain, frames):
    still = torch.rand(1, 1, 3, 16, 16) * 0.2
    motion = torch.rand(1, frames, 3, 16, 16)
    motion -= motion.mean(1, keepdim=True)
    motion *= size / motion.square().mean().sqrt()
    padded = torch.cat([still + motion, torch.rand(1, 2, 3, 16, 16)], 1)
    gain = min(max(ORDINARY_MOTION / size, 1), max_gain)
    got = magnify_motion(padded, torch.tensor([frames]), max_gain)[:, :frames]
    torch.testing.assert_close(got, still + gain * motion, atol=1e-5, rtol=0)


def test_bytes_floats_and_a_static_plan_give_one_answer_whatever_the_batch():
    model = Tvlt(TvltConfig(**SMALL, outputs=3, motion_gain=5.0, pooling="mean")).eval()
    video = torch.randint(100, 104, (3, 3, 3, 32, 32), dtype=torch.uint8)
    counts = [3, 1, 2]
    alone = torch.cat([model(video[at, None, :count]) for at, count in enumerate(counts)])
    torch.testing.assert_close(model(video / 127.5 - 1, frame_counts=counts), alone, atol=1e-5, rtol=0)
    torch.testing.assert_close(
        model(plan=model.plan(video, frame_counts=counts, static=True)), alone, atol=1e-5, rtol=0
    )


@pytest.mark.parametrize(
    ("start", "fields", "expected"),
    [
        ("authors", {}, ("cls", 1)),
        ("authors", {"pooling": "mean"}, ("mean", 1)),
        ("classifier", {}, ("cls", 1)),
        ("encoder", {}, ("mean", 10)),
    ],
)
def test_the_authors_weights_and_trained_classifiers_keep_their_inputs(start, fields, expected, tmp_path):
    path = tmp_path / "start.ckpt"
    if start == "authors":
        torch.save(as_released(random_yardstick().state_dict()), path)
    else:
        Tvlt(TvltConfig(**SMALL, outputs=2 * (start == "classifier"))).save_pretrained(path)
    config = Recipe.load("classify", init=str(path), **fields).build_task([{"label": "a"}, {"label": "b"}]).model.config
    assert (config.pooling, config.motion_gain) == expected
