"""What the authors of VATT, MERLOT and RESERVE report: their scores, ablations and sizes."""

import json
import math

import pytest
import torch

from tests.tasks.support import CPU, GivenRows, as_json, clips_of, task_of, train
from tvlt_fast.batch import ClipInfo
from tvlt_fast.data.demo import ensure_demo
from tvlt_fast.errors import SettingError
from tvlt_fast.models.reserve.sequences import AUDIO_SPAN, MASK_AUDIO
from tvlt_fast.ranks import Ranks
from tvlt_fast.recipes.recipe import Recipe
from tvlt_fast.training.step import Trainer
from tvlt_fast.training.synthetic import full_batch


def scores(task, rows):
    scored = [(ClipInfo(0, 0, 0, cells={"question": "?"} | cells), torch.tensor(logits)) for cells, logits in rows]
    return task.score(GivenRows(scored)).metrics


def cloze_over(labels, folder):
    (folder / "labels.json").write_text(json.dumps(labels))
    return task_of("reserve-cloze-tiny", labels_file=str(folder / "labels.json"))


def test_a_cloze_answer_outside_the_list_is_a_miss(tmp_path):
    task = cloze_over(list("abcdef"), tmp_path)
    answers = ["a", " A", "1", "f", "zebra"]
    assert not any(task.check_rows([{"question": "?", "answer": answer} for answer in answers], training=False))
    found = scores(task, [({"answer": answer}, [5.0, 4, 3, 2, 1, 0]) for answer in answers])
    losses = -torch.arange(5.0, -1, -1).log_softmax(0)[[0, 0, 1, 5]]
    expected = {"accuracy": 2 / 5, "top5": 3 / 5, "listed": 4 / 5, "loss": losses.sum().item() / 5}
    assert found == pytest.approx(expected | {"mean_class_accuracy": 1 / 3, "mean_class_top5": 2 / 3})
    assert list(task.check_rows([{"question": "?", "answer": ""}], training=False)) == ["answer is empty"]


def test_an_unlisted_number_is_no_place_in_a_list_that_has_numbers(tmp_path):
    found = scores(cloze_over(["man", "dog", "2"], tmp_path), [({"answer": "1"}, [0.0, 9, 0])])
    assert found == {"loss": 0, "accuracy": 0, "top5": 0, "listed": 0}


def test_vcrs_three_scores_on_a_worked_example():
    marks = {
        "answer": {0: True, 1: True, 2: True, 3: False, 4: True},
        "rationale": {3: True, 2: False, 1: False, 0: True},
    }
    rows = [
        ({"question_id": question, "kind": kind, "choices": "a|b", "answer": "a"}, [1.0 if is_right else -1.0, 0])
        for kind, by_question in marks.items()
        for question, is_right in by_question.items()
    ]
    task = task_of("merlot-choice-tiny")
    found = scores(task, rows)
    assert [found[name] for name in ("q_to_a", "qa_to_r", "q_to_ar")] == [4 / 5, 2 / 4, 1 / 4]
    assert scores(task, rows[:5]).keys() == {"loss", "accuracy"}


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("vatt-tiny", {"audio": 0.0, "text": 2.0}),
        ("merlot-tiny", {"word": 2.0, "contrast": 0.0, "order": 3.0}),
        ("reserve-tiny", {"frame": 2.0, "audio": 3.0, "text": 0.0}),
    ],
)
def test_each_loss_has_its_weight(name, weights):
    recipe = Recipe.load(name, **{f"{term}_weight": weight for term, weight in weights.items()})
    trainer = Trainer(recipe.build_task(), recipe.training, Ranks(CPU))
    counts = trainer.train_step(0, [full_batch(recipe.clips, 2, CPU)])
    means = trainer.task.means_of(trainer.sums, counts)
    assert means["loss"] == pytest.approx(sum(weight * means[f"{term}_loss"] for term, weight in weights.items()))
    with pytest.raises(SettingError, match="nothing to train on"):
        Recipe.load(name, **{f"{term}_weight": 0 for term in weights})


def planned_ids(**fields):
    planner = task_of("reserve-tiny", **fields).objectives[0].planner
    (clip,) = full_batch(clips_of("reserve-tiny"), 1, CPU).clips
    return [[token_id for token_id, *_ in sequence.tokens] for sequence in planner.plan(clip, 0, 0).sequences]


@pytest.mark.parametrize(
    ("fields", "heard", "asked"),
    [
        ({"neighbour_text_probability": 0, "matching_text_probability": 0}, 9 + 12, 3),
        ({"neighbour_text_probability": 0, "matching_text_probability": 1, "span_mask_ratio": 0.5}, 6, 6),
        ({"sound_as": "target", "matching_text_probability": 0}, 0, 3),
        ({"sound_as": "none", "matching_text_probability": 0}, 0, 0),
    ],
)
def test_reserves_ablations_set_how_many_of_12_thirds_are_heard_and_asked_for(fields, heard, asked):
    sequences = planned_ids(**fields)
    assert sum(ids.count(AUDIO_SPAN) for ids in sequences) == heard
    assert sum(ids.count(MASK_AUDIO) for ids in sequences) == asked


def test_reserve_trains_without_sound():
    recipe = Recipe.load("reserve-tiny", sound_as="none")
    task = recipe.build_task()
    task.model.encode_audio = lambda _thirds: pytest.fail("sound was encoded")
    trainer = Trainer(task, recipe.training, Ranks(CPU))
    counts = trainer.train_step(0, [full_batch(recipe.clips, 2, CPU)])
    means = task.means_of(trainer.sums, counts)
    assert means.keys() == {"loss", "frame_loss", "text_loss"}
    assert math.isfinite(means["loss"])
    assert not task.needs.sound


@pytest.mark.parametrize(("name", "depth"), [("vatt-medium", 12), ("vatt-large", 24)])
def test_a_larger_vatt_keeps_its_base_audio_tower(name, depth):
    with torch.device("meta"):
        model = task_of(name, tokenizer="hashed").model
    assert [(stack.width, len(stack.blocks)) for stack in model.stacks] == [(1024, depth), (768, 12)]
    assert model.audio.aggregate.shape[-1] == model.audio_to_fine.in_features == 768


def test_reserve_large_has_the_published_size():
    with torch.device("meta"):
        model = task_of("reserve-large").model
    parts = model.frame_patches, model.frame_encoder, model.frame_pool, model.joint, model.words
    assert round(sum(param.numel() for part in parts for param in part.parameters()) / 1e6) == 644


def test_merlot_learns_open_ended_answers(tmp_path):
    run = train("merlot-qa-tiny", "demo", tmp_path / "run", steps=60, num_frames=1)
    assert as_json("eval", run, "--data", "demo")["accuracy"] > 0.6  # the question alone gives 3/8
    video = ensure_demo().parent / "025.mp4"
    assert as_json("predict", run, video, "--text", "what colour is the disc?")[0]["answer"] == "green"


def test_reserve_classifies_with_and_without_sound(clips, tmp_path):
    run = train("reserve-classify-tiny", clips, tmp_path / "run", steps=1, batch=4)
    both = as_json("eval", run, "--data", clips)
    video = as_json("eval", run, "--data", clips, "--modality", "video")
    assert both["scored"] == video["scored"] > 0
    assert both["loss"] != pytest.approx(video["loss"], rel=1e-4)
