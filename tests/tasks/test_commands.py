"""eval, predict, search, embed and reconstruct, on barely trained models."""

import json
import shutil
from unittest import mock

import numpy as np
import PIL.Image
import pytest
import torch

import tvlt_fast
from tests.media.support import picture, write_video
from tests.models.support import SMALL
from tests.tasks.support import as_json, rows_of, train, write_manifest
from tests.train.support import cli, finish, flags, metrics, start, train_arguments
from tvlt_fast.models.patches import PatchEmbedding
from tvlt_kernels import log_mel

QUICK = {"steps": 1, "batch": 4}
HERE = {"workers": 0, "device": "cpu"}


@pytest.fixture(scope="module")
def runs(clips, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return {
        name: train(f"{name}-tiny", clips, folder / name, **QUICK)
        for name in ("pretrain", "classify", "vqa", "retrieval")
    }


def test_a_prediction_averages_its_windows_by_duration(runs, tmp_path):
    path, window = write_video(tmp_path / "a.mp4"), 65_535 / 44_100
    model, total = tvlt_fast.Tvlt.from_pretrained(runs["classify"]), 0
    for begin, end in (0, window), (window, 2 * window), (2 * window, 4):
        clip = tvlt_fast.load_clip(path, begin, end, 1)
        total += (end - begin) / 4 * model.classify(clip.frames[None], *log_mel(clip.waveform[None]))[0].detach()
    (answer,) = tvlt_fast.predict(runs["classify"], path, micro_batch=2, **HERE).rows
    assert model.labels == ["blue", "green", "red", "yellow"]
    assert answer == {
        "file": str(path),
        "label": model.labels[total.argmax()],
        "probability": pytest.approx(total.softmax(0).max().item(), abs=1e-6),
        "top": [
            {"label": model.labels[place], "probability": pytest.approx(total.softmax(0)[place].item(), abs=1e-6)}
            for place in total.topk(3).indices
        ],
    }


def test_predict_keeps_the_order_names_bad_files_and_prints_text_as_text(runs, clips, tmp_path):
    odd = shutil.copy(clips.parent / "000.mp4", tmp_path / "[red]\x1b[2J.mp4")
    PIL.Image.fromarray(picture(3)).save(tmp_path / "still.png")
    files = odd, tmp_path / "absent.mp4", tmp_path / "still.png", write_manifest(tmp_path / "m.csv", rows_of(clips)[:2])
    answers = as_json("predict", runs["classify"], *files, status=1)
    assert [each["file"].rpartition("/")[2] for each in answers] == [odd.name, "still.png", "000.mp4", "001.mp4"]
    assert answers[0]["probability"] == pytest.approx(answers[2]["probability"], abs=1e-6)
    table = cli("predict", runs["classify"], *files, *flags(**HERE), status=1)
    assert "[red]\\x1b[2J.mp4" in table.stdout
    assert "absent.mp4: No such file" in table.stderr


def test_a_question_is_spoken_and_never_left_out(runs, clips, tmp_path):
    PIL.Image.fromarray(picture(3)).save(still := tmp_path / "still.png")
    (answer,) = as_json("predict", runs["vqa"], still, "--audio", clips.parent / "000.mp4")
    assert answer["answer"] in {"red", "green", "blue", "yellow", "small", "large"}
    assert "it has no sound" in cli("predict", runs["vqa"], still, *flags(**HERE), status=1).stderr
    assert "give --audio" in cli("predict", runs["vqa"], still, "--text", "why?", status=1).stderr


def test_vqa_writes_a_submission_even_without_answers(runs, clips, tmp_path):
    rows = [row | {"answer": "", "label": ""} for row in rows_of(clips)[:3]]
    scores = as_json("eval", runs["vqa"], "--data", write_manifest(tmp_path / "m.csv", rows), "--split", "all")
    assert "accuracy" not in scores
    with open(scores["submission"]) as file:
        assert [(each["question_id"], type(each["answer"])) for each in json.load(file)] == [
            (0, str),
            (1, str),
            (2, str),
        ]


def test_evaluation_counts_what_it_could_not_score(runs, clips, tmp_path):
    rows = [row for row in rows_of(clips) if row["split"] == "val"]
    rows[1] |= {"video": "absent.mp4"}
    for name in ("classify", "retrieval"):
        scores = as_json("eval", runs[name], "--data", write_manifest(tmp_path / "m.csv", rows))
        assert (scores["scored"], scores["skipped"]) == (7, 1)


def test_retrieval_embeds_each_clip_once(runs, clips):
    with mock.patch.object(PatchEmbedding, "forward", autospec=True, side_effect=PatchEmbedding.forward) as embed:
        tvlt_fast.evaluate(runs["retrieval"], clips, micro_batch=3, **HERE)
    batches = [len(call.args[1].source) for call in embed.call_args_list]
    assert sum(batches) == 2 * 8


def test_two_ranks_share_the_pairs_and_agree_with_one(runs, clips, tmp_path):
    rows = [*rows_of(clips)[:12], rows_of(clips)[0]]
    arguments = "eval", runs["retrieval"], "--data", write_manifest(tmp_path / "m.csv", rows), "--split", "all"
    out, _ = finish(start([*arguments, "--json", *flags(**HERE)], ranks=2))
    assert json.loads(out) == as_json(*arguments)


@pytest.mark.parametrize(
    ("recipe", "change", "message"),
    [
        ("classify", {"label": "mauve"}, "row 27: label 'mauve' is not one that the model is trained on (blue, green"),
        ("classify", {"label": ""}, "row 27: label is empty"),
        ("sentiment", {"sentiment": "good"}, "row 27: sentiment 'good' is not a number"),
        ("emotion", {"fear": None}, "row 2: there is no column named fear"),
        ("reserve-choice", {"answer": "7"}, "row 27: answer '7' is neither one of the choices nor a place"),
    ],
)
def test_a_bad_label_names_its_row(recipe, change, message, clips, tmp_path):
    rows = rows_of(clips)
    rows[25] |= change
    rows = [{name: value for name, value in row.items() if change.get(name, "") is not None} for row in rows]
    options = flags(data=write_manifest(tmp_path / "m.csv", rows), out=tmp_path / "run")
    assert message in cli("train", f"{recipe}-tiny", *options, status=1).stderr


def test_other_labels_get_a_new_last_layer_and_the_same_keep_theirs(runs, clips, tmp_path):
    before = tvlt_fast.Tvlt.from_pretrained(runs["classify"]).classifier.out.weight
    for number, labels in enumerate(
        (["blue", "green", "red", "yellow"], {"red": 0, "green": 1, "blue": 2, "yellow": 3})
    ):
        (file := tmp_path / "labels.json").write_text(json.dumps(labels))
        run = train(
            "classify-tiny",
            clips,
            tmp_path / str(number),
            init=runs["classify"],
            labels_file=file,
            learning_rate=0,
            **QUICK,
        )
        model = tvlt_fast.Tvlt.from_pretrained(run)
        assert (model.labels, torch.equal(model.classifier.out.weight, before)) == (list(labels), number == 0)


@pytest.mark.parametrize(
    "switches",
    [
        "--separate-encoders --joint-decoding --audio-patch 16x16 --speech-probability 1",
        "--separate-encoders --language text --matching-weight 0",
        "--language text --reconstruction-weight 0 --word-weight 0",
    ],
)
def test_the_ablations_train(switches, runs, clips, tmp_path):
    cli("train", "pretrain-tiny", *flags(data=clips, out=tmp_path, **HERE, **QUICK), *switches.split())
    terms = {
        name.removesuffix("_loss") for name in metrics(tmp_path)[0] if name.endswith("_loss") and "valid" not in name
    }
    assert terms == (
        {"matching", "audio", "video"}
        if "joint" in switches
        else {"word", "video"}
        if "sep" in switches
        else {"matching"}
    )


def test_embed_writes_what_the_model_gives(runs, clips, tmp_path):
    path = write_video(tmp_path / "a.mp4", seconds=1)
    clip = tvlt_fast.load_clip(path, num_frames=2)
    expected = (
        tvlt_fast.Tvlt.from_pretrained(runs["pretrain"])
        .embed(clip.frames[None], *log_mel(clip.waveform[None]))
        .detach()
    )
    printed = json.loads(cli("embed", runs["pretrain"], path, *flags(**HERE)).stdout)
    np.testing.assert_allclose([printed["embedding"]], expected, atol=1e-5)
    cli("embed", runs["pretrain"], path, path, *flags(out=tmp_path / "e.npy", **HERE))
    np.testing.assert_allclose(np.load(tmp_path / "e.npy"), expected.repeat(2, 1), atol=1e-5)
    cli("embed", runs["pretrain"], "absent.mp4", path, *flags(out=tmp_path / "f.npy", **HERE), status=1)
    assert not (tmp_path / "f.npy").exists()
    assert np.load(tmp_path / "f.readable.npz")["files"].tolist() == [str(path)]


def test_reconstruct_draws_the_original_and_spares_its_input(runs, tmp_path):
    path = write_video(tmp_path / "a.mp4", seconds=1)
    cli("reconstruct", runs["pretrain"], path, *flags(out=tmp_path / "a.png", **HERE))
    drawn = torch.from_numpy(np.array(PIL.Image.open(tmp_path / "a.png"))).permute(2, 0, 1)
    assert drawn.shape[1:] == (3 * 228 + 3 * 132 - 4, 452)
    assert torch.equal(drawn[:, :224, :224], tvlt_fast.load_clip(path).frames[0])
    assert (drawn[:, 228:452, :224] == 128).all(0).float().mean() == pytest.approx(0.75, abs=0.01)
    arguments = "reconstruct", runs["pretrain"], tmp_path / "a.png", "--out", tmp_path / "a.png"
    assert "is one of the inputs" in cli(*arguments, status=1).stderr


def test_weights_that_were_not_trained_for_a_command_are_refused(runs, clips, tmp_path):
    video = clips.parent / "000.mp4"
    tvlt_fast.export(tvlt_fast.Tvlt.from_pretrained(runs["retrieval"]), tmp_path / "export.ckpt", "authors")
    whole = tmp_path / "whole.ckpt"
    torch.save(dict(torch.load(tmp_path / "export.ckpt")), whole)  # as the authors save it, without our recipe
    torch.save(
        {name: each for name, each in torch.load(whole).items() if "matching" not in name}, tmp_path / "bare.ckpt"
    )
    for arguments, message in [
        (("search", runs["classify"], "--query", video, "--data", clips), "was not trained for matching"),
        (("reconstruct", runs["classify"], video, "--out", tmp_path / "a.png"), "has no trained decoder"),
        (("predict", whole, video), "name its task with --recipe"),
        (("predict", whole, video, "--recipe", "sentiment"), "no classifier"),
        (("predict", tmp_path / "bare.ckpt", video, "--recipe", "retrieval-tiny"), "no trained matching_head"),
        (("train", "merlot-choice", "--data", clips, "--out", tmp_path / "run"), "pass --init with a merlot run"),
    ]:
        assert message in cli(*arguments, status=1).stderr
    expected = as_json("predict", runs["retrieval"], video)
    assert as_json("predict", tmp_path / "export.ckpt", video) == expected
    assert as_json("predict", tmp_path / "export.ckpt", video, "--recipe", "retrieval-tiny") == expected


def test_no_message_lets_a_name_command_the_terminal(runs, clips, tmp_path):
    odd = tmp_path / "a\x1b]0;title\x07\x9b2J"
    odd.mkdir()
    (odd / "empty.mp4").touch()
    video = clips.with_name("000.mp4")
    for status, *arguments in [
        (1, *train_arguments(odd, tmp_path / "run")),
        (1, "eval", odd / "absent", "--data", clips),
        (1, "embed", runs["pretrain"], video, odd / "empty.mp4", *flags(**HERE), "--out", odd / "e.npy"),
        (0, "prepare", video, "--out", odd / "shards", "--workers", 0),
        (2, "check", clips, odd),
    ]:
        said = cli(*arguments, status=status).output
        assert "a\\x1b]0;title\\x07" in said
        assert not set(said) & set("\x1b\x07\x9b")


def test_weights_without_an_audio_side_draw_and_embed_frames_alone(clips, tmp_path):
    """As ImageNet MAE's are. Untrained audio layers would give noise that looks like a result."""
    model = tvlt_fast.Tvlt(tvlt_fast.TvltConfig(**SMALL))
    tvlt_fast.export(model, tmp_path / "whole.ckpt", "authors")
    stored = torch.load(tmp_path / "whole.ckpt")
    for name in [name for name in stored if name.startswith(("patch_embed_a.", "mae_score_audio."))]:
        del stored[name]
    torch.save(stored, tmp_path / "mae.ckpt")
    video = clips.with_name("000.mp4")
    said = cli("reconstruct", tmp_path / "mae.ckpt", video, "--out", tmp_path / "a.png", *flags(**HERE)).stderr
    assert "only the frames are used" in said
    assert PIL.Image.open(tmp_path / "a.png").height == 3 * 228 - 4
    (row,) = tvlt_fast.embed(tmp_path / "mae.ckpt", video, workers=0).rows
    expected = model.embed(tvlt_fast.load_clip(video).frames[None], torch.zeros(1, 16, 128), [0])
    np.testing.assert_allclose(row["embedding"], expected[0].detach(), atol=1e-5)


def test_a_decoder_that_training_left_idle_draws_nothing(clips, tmp_path):
    run = train("pretrain-tiny", clips, tmp_path / "run", steps=1, batch=4, reconstruction_weight=0)
    refused = cli("reconstruct", run, clips.with_name("000.mp4"), "--out", tmp_path / "a.png", status=1)
    assert "has no trained decoder" in refused.stderr
