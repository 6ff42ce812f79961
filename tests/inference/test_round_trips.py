"""Every way of saving, exporting, loading and calling a trained model gives the answer that its run gives."""

import copy
import json
import math

import pytest
import torch

import tvlt_fast
from tests.inference.support import HERE
from tests.media.support import write_video
from tests.models.support import SMALL
from tests.tasks.support import rows_of, write_manifest
from tests.train.support import QUICK, cli, flags
from tvlt_fast import Predictor, Tvlt, WeightsError
from tvlt_kernels import log_mel

EXPORTABLE = {"classifier_pooler": False}
RUNS = {
    "several labels": ("classify-tiny", {"multi_label": True} | EXPORTABLE),
    "sound alone": ("classify-tiny", {"modality": "audio"} | EXPORTABLE),
    "frames alone": ("classify-tiny", {"modality": "video", "num_frames": 2} | EXPORTABLE),
    "sentiment": ("sentiment-tiny", {}),
}
WINDOW_SAMPLES = 22_050


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """Exactly two windows long."""
    return write_video(tmp_path_factory.mktemp("video") / "a.mov", 1, audio="pcm_s16le")


@pytest.fixture(scope="module", params=RUNS)
def run(request, clips, tmp_path_factory):
    """Trained so that Hugging Face's format can hold it, or for sentiment the authors'."""
    recipe, fields = RUNS[request.param]
    folder = tmp_path_factory.mktemp("run")
    data = write_manifest(folder / "m.csv", rows_of(clips)[:4])
    fields = QUICK | {"steps": 2, "batch": 4, "window_samples": WINDOW_SAMPLES, "workers": 0} | fields
    return tvlt_fast.train(recipe, data=data, out=folder / "run", **fields).run


def numbers(answer):
    if "sentiment" in answer:
        return {"sentiment": answer["sentiment"]}
    return answer.get("probabilities") or {entry["label"]: entry["probability"] for entry in answer["top"]}


def predicted(weights, video, **overrides):
    (row,) = tvlt_fast.predict(weights, video, top=99, **HERE | overrides).rows
    return numbers(row)


def saved(model, folder):
    model.save_pretrained(folder / "saved")
    return folder / "saved"


def saved_twice(model, folder):
    return saved(Tvlt.from_pretrained(saved(model, folder), model.labels, decoder_depth=0), folder / "again")


def merged_with_lora(model, folder):
    peft = pytest.importorskip("peft", reason="peft is not installed")
    return saved(peft.get_peft_model(model, peft.LoraConfig(target_modules=["qkv"])).merge_and_unload(), folder)


def exported(model, folder):
    tvlt_fast.export(model, folder / "export", "authors" if model.config.classifier_pooler else "hugging-face")
    return folder / "export"


def checkpoint(model, _folder):
    return f"{model.origin.path}/checkpoints/step-0000002"


@pytest.mark.parametrize("way", [saved, saved_twice, merged_with_lora, exported, checkpoint])
def test_every_way_of_storing_and_calling_gives_the_runs_answer(way, run, video, tmp_path):
    expected = pytest.approx(predicted(run, video), abs=1e-5)
    stored = way(Tvlt.from_pretrained(run), tmp_path)
    model = Tvlt.from_pretrained(stored)
    assert predicted(stored, video) == expected
    assert predicted(copy.deepcopy(model), video) == expected

    predictor = Predictor(model)
    whole = tvlt_fast.load_clip(video)
    assert numbers(predictor.answer(whole.frames, whole.waveform)) == expected
    halves = [tvlt_fast.load_clip(video, start, start + 0.5, model.recipe["num_frames"]) for start in (0, 0.5)]
    inputs = torch.stack([half.frames for half in halves]), *log_mel(torch.stack([half.waveform for half in halves]))
    torch.testing.assert_close(model(*inputs).mean(0), predictor(whole.frames, whole.waveform))

    vector = torch.from_numpy(tvlt_fast.embed(run, video, **HERE).rows[0]["embedding"])
    torch.testing.assert_close(torch.from_numpy(tvlt_fast.embed(stored, video, **HERE).rows[0]["embedding"]), vector)
    torch.testing.assert_close(Predictor(model, "embed")(whole.frames, whole.waveform), vector)
    torch.testing.assert_close(model.embed(*inputs).mean(0), vector)


def test_an_exported_program_reads_the_trained_modality(run, video):
    model = Tvlt.from_pretrained(run)
    clip = tvlt_fast.load_clip(video, 0, 0.5, model.recipe["num_frames"])
    inputs = clip.frames[None], log_mel(clip.waveform[None])[0]
    logits = torch.export.export(model, inputs).module()(*inputs)[0]
    torch.testing.assert_close(logits, Predictor(model)(clip.frames, clip.waveform), atol=1e-4, rtol=0)


def test_a_predictor_takes_only_frames_of_the_trained_size(clips, video, tmp_path):
    fields = QUICK | {"steps": 1, "batch": 2, "window_samples": 44_100, "frame_height": 64, "frame_width": 96}
    run = tvlt_fast.train("classify-tiny", data=clips, out=tmp_path / "run", workers=0, **fields).run
    predictor = Predictor(Tvlt.from_pretrained(saved(Tvlt.from_pretrained(run), tmp_path)))
    clip = tvlt_fast.load_clip(video, size=(64, 96))
    assert numbers(predictor.answer(clip.frames, clip.waveform)) == pytest.approx(predicted(run, video), abs=1e-5)
    with pytest.raises(ValueError, match=r"use load_clip\(size=\(64, 96\)\)"):
        predictor(tvlt_fast.load_clip(video).frames)


def test_the_trained_modality_is_only_a_default(run, video):
    model = Tvlt.from_pretrained(run)
    if model.modality != "both":
        assert predicted(run, video, modality="both") != pytest.approx(predicted(run, video), abs=1e-5)
    model.recipe["modality"] = "audio"
    with pytest.raises(ValueError, match="needs sound"):
        Predictor(model)(tvlt_fast.load_clip(video).frames)


def test_a_model_that_is_trained_in_place_is_saved_with_its_recipe(clips, video, tmp_path):
    model = Tvlt.untrained(["blue", "green", "red", "yellow"], **SMALL | {"decoder_depth": 0})
    fields = {"steps": 1, "batch": 2, "multi_label": True, "modality": "audio"}
    run = tvlt_fast.train("classify-tiny", data=clips, out=tmp_path / "run", model=model, **fields | HERE).run
    assert predicted(saved(model, tmp_path), video) == predicted(run, video)


def test_new_labels_keep_the_clip_settings_and_drop_the_task(run, video, tmp_path):
    model = Tvlt.from_pretrained(run, ["no", "yes"])
    assert (model.recipe["window_samples"], model.modality) == (WINDOW_SAMPLES, "both")
    answer = predicted(saved(model, tmp_path), video)
    assert answer == predicted(model, video)
    assert sum(answer.values()) == pytest.approx(1)


def test_an_export_without_its_contrastive_head_still_matches(aligned, video, tmp_path):
    tvlt_fast.export(Tvlt.from_pretrained(aligned), tmp_path / "a.ckpt", "authors")
    assert tvlt_fast.predict(tmp_path / "a.ckpt", video, **HERE) == tvlt_fast.predict(aligned, video, **HERE)


def test_settings_that_a_format_would_lose_are_refused(tmp_path):
    model = Tvlt.untrained(["a", "b"], **SMALL, classifier_pooler=False, pooling="mean", motion_gain=2.0)
    with pytest.raises(WeightsError, match=r"train with --pooling cls --motion-gain 1\.0"):
        exported(model, tmp_path)


def test_hugging_faces_own_multi_label_setting_is_followed(video, tmp_path):
    folder = exported(Tvlt.untrained(["a", "b", "c"], **SMALL, classifier_pooler=False), tmp_path)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"problem_type": "multi_label_classification"}))
    assert sum(predicted(folder, video, num_frames=1).values()) > 1.2


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_weights_that_diverged_give_no_answer(value, video, tmp_path):
    model = Tvlt.untrained(["a", "b"], **SMALL)
    model.cls_token.data[3] = value
    for use in (lambda: tvlt_fast.predict(model, video), lambda: Predictor(model)):
        with pytest.raises(WeightsError, match="NaN or infinite weights, in cls_token"):
            use()
    refused = cli("predict", saved(model, tmp_path), video, "--json", *flags(**HERE), status=1)
    assert (refused.stdout, "training diverged" in refused.stderr) == ("", True)
