"""Weights in and out, against the real transformers classes and the yardstick."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import tvlt_fast
from tests.dropin.support import from_transformers, stirred
from tests.models.support import SMALL, random_clips, released_shapes
from tests.tasks.support import task_of
from tests.train.support import cli
from tvlt_fast import Tvlt, TvltConfig, WeightsError, export, load_clip
from tvlt_fast.benchmark.plain_tvlt import PlainTvlt
from tvlt_fast.models.weights import formats, names
from tvlt_kernels import log_mel


def float_clips():
    video, mel, lengths = random_clips([32, 32])
    return video / 127.5 - 1, mel, lengths


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("authors", {"heads": 2, "decoder_heads": 2, "ranking_head": True}),
        ("authors", {"audio_patch": "2x128", "labels": ["a", "b"]}),
        ("authors", {"language": "text", "vocabulary": 50, "max_text_tokens": 9}),
        ("hugging-face", {"heads": 2, "decoder_heads": 2, "audio_patch": "2x128"}),
        ("hugging-face", {"labels": ["a", "b"], "classifier_pooler": False}),
    ],
)
def test_an_export_round_trips_and_is_never_overwritten(kind, config, tmp_path):
    model = stirred(Tvlt.untrained(**SMALL | config))
    export(model, tmp_path / "out", kind)
    again = Tvlt.from_pretrained(tmp_path / "out")
    assert (again.config, list(again.labels)) == (model.config, model.labels)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), atol=0, rtol=0)
    with pytest.raises(WeightsError, match="exists already"):
        export(model, tmp_path / "out", kind)


@pytest.mark.parametrize(
    ("kind", "config", "message"),
    [
        ("hugging-face", {"outputs": 2}, "no place for classifier.pooler.weight; train with --no-classifier-pooler"),
        ("authors", {"outputs": 2, "classifier_pooler": False}, "train with --classifier-pooler"),
        ("authors", {"outputs": 2, "linear_classifier": True}, "no linear classifier"),
        ("hugging-face", {"outputs": 2, "linear_classifier": True}, "no linear classifier"),
        ("authors", {"separate_encoders": True}, "no place for language_encoder"),
        ("authors", {"joint_decoding": True}, "no joint decoding"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(kind, config, message, tmp_path):
    with pytest.raises(WeightsError, match=message):
        export(Tvlt(TvltConfig(**SMALL | config)), tmp_path / "out", kind)
    assert list(tmp_path.iterdir()) == []


def test_only_tvlt_is_exported(tmp_path):
    with pytest.raises(WeightsError, match="holds a Tvlt, and this is a Vatt"):
        export(task_of("vatt-tiny").model, tmp_path / "out", "authors")


def test_the_authors_format_has_the_released_keys_and_runs_in_their_architecture(tmp_path):
    with torch.device("meta"):
        theirs, _ = formats.to_theirs(Tvlt().state_dict(), names.AUTHORS)
    assert {name: tuple(each.shape) for name, each in theirs.items()} == released_shapes("pretrained")
    (model := stirred(Tvlt(TvltConfig(**SMALL)))).save_pretrained(tmp_path / "ours")
    cli("export", tmp_path / "ours", "--format", "authors", "--out", tmp_path / "a.ckpt")
    plain, (video, mel, lengths) = PlainTvlt(**SMALL), float_clips()
    plain.load_released(torch.load(tmp_path / "a.ckpt"))
    torch.testing.assert_close(plain.match(video, mel[:, None]), model.match(video, mel, lengths), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["TvltForPreTraining", "TvltForAudioVisualClassification", "TvltModel"])
def test_hugging_faces_models_come_in_and_go_out_with_the_same_outputs(name, tmp_path):
    theirs = from_transformers(name, intermediate_size=256, decoder_intermediate_size=128).eval()
    theirs.save_pretrained(tmp_path / "in")
    ours, (video, mel, lengths) = Tvlt.from_pretrained(tmp_path / "in"), float_clips()
    assert ours.load_report.unused == []
    export(ours, tmp_path / "out", "hugging-face")
    again, report = type(theirs).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert (report["missing_keys"], report["mismatched_keys"]) == ([], [])
    for model in (theirs, again):
        if name == "TvltForPreTraining":
            got = model(video, mel[:, None], pixel_values_mixed=video, labels=torch.ones(2)).matching_logits[:, 0]
        else:
            got = model(video, mel[:, None])[0]
        method = {"TvltModel": ours.embed, "TvltForPreTraining": ours.match}.get(name, ours.classify)
        torch.testing.assert_close(
            got[:, 0] if got.ndim == 3 else got, method(video, mel, lengths), atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize("audio_patch", ["16x16", "8x32", "2x128"])
def test_a_classify_run_with_their_head_goes_to_hugging_face_with_its_processor(audio_patch, clips, tmp_path):
    transformers = pytest.importorskip("transformers", reason="transformers is not installed")
    fields = {"steps": 2, "batch": 4, "audio_patch": audio_patch, "classifier_pooler": False, "workers": 0}
    run = tvlt_fast.train("classify-tiny", clips, tmp_path / "run", device="cpu", **fields).run
    cli("export", run, "--format", "hugging-face", "--out", tmp_path / "out")
    ours = Tvlt.from_pretrained(run)
    theirs = transformers.TvltForAudioVisualClassification.from_pretrained(tmp_path / "out")
    assert list(theirs.config.id2label.values()) == ours.labels

    clip = load_clip(clips.with_name("000.mp4"), 0, 0.9, num_frames=2)
    mel, lengths = log_mel(clip.waveform[None])
    processor = transformers.TvltProcessor.from_pretrained(tmp_path / "out")
    inputs = processor(list(clip.frames.numpy()), clip.waveform.numpy(), sampling_rate=44_100, return_tensors="pt")
    torch.testing.assert_close(inputs["pixel_values"][0], clip.frames / 127.5 - 1, atol=1e-6, rtol=0)
    assert inputs["pixel_mask"].shape == (1, 2 * 196)
    # Their Mel mirrors the clip's ends, keeps its mean and drops its last frame.
    inner = slice(3, int(lengths) - 3)
    assert (inputs["audio_values"][0, 0, inner] - mel[0, inner]).abs().mean() < 2e-3
    expected = ours.classify(clip.frames[None], mel, lengths)
    torch.testing.assert_close(theirs(**inputs).logits, expected, atol=0.02, rtol=0)
    padded = F.pad(mel, (0, 0, 0, -mel.shape[1] % ours.config.audio_patch_size[0]), value=-1)
    exact = theirs(inputs["pixel_values"], padded[:, None]).logits
    torch.testing.assert_close(exact, expected, atol=1e-5, rtol=0)


def test_a_hugging_face_folder_loads_without_transformers(tmp_path):
    export(Tvlt(TvltConfig(**SMALL)), tmp_path / "out", "hugging-face")
    program = "import sys, tvlt_fast; sys.modules['transformers'] = None; tvlt_fast.Tvlt.from_pretrained(sys.argv[1])"
    subprocess.run([sys.executable, "-c", program, tmp_path / "out"], check=True)
