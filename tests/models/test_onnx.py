"""`export --format onnx` gives the model's own answers in ONNX Runtime, from frames and waveforms."""

import json
import sys
from pathlib import Path

import pytest
import torch

import tvlt_fast
from tests.dropin.support import stirred
from tests.train.support import cli
from tvlt_fast import Predictor, Tvlt, TvltError, WeightsError
from tvlt_fast.models.weights import onnx_graph

onnxruntime = pytest.importorskip("onnxruntime", reason="onnxruntime is not installed")
pytest.importorskip("onnxscript", reason="onnxscript is not installed")

LABELS = ["cat", "007", "犬"]
TINY = {"width": 32, "depth": 1, "heads": 2, "decoder_depth": 0}
CLASSIFY = {"pooling": "mean", "motion_gain": 10.0, "linear_classifier": True}
CLIPS = {"num_frames": 4, "window_samples": 65_535, "frame_height": 48, "frame_width": 80}


def model_of(config, **recipe):
    model = stirred(Tvlt.untrained(LABELS, **TINY | config)).eval()
    model.recipe = CLIPS | recipe
    return model


def exported(model, path):
    tvlt_fast.export(model, path, "onnx")
    return onnxruntime.InferenceSession(path)


def assert_predictors_answers(session, model, clips):
    """`clips` are frames and a waveform each. What pads them is not blank, so that reading it would show."""
    frames = torch.full((len(clips), max(1, *(len(f) for f, _ in clips)), 3, 48, 80), 200, dtype=torch.uint8)
    waveforms = torch.ones(len(clips), max(1, *(len(waveform) for _, waveform in clips)))
    for place, (own_frames, waveform) in enumerate(clips):
        frames[place, : len(own_frames)] = own_frames
        waveforms[place, : len(waveform)] = waveform
    frame_counts, sample_counts = torch.tensor([[len(part) for part in clip] for clip in clips]).T.contiguous()
    feed = {"frames": frames, "frame_counts": frame_counts, "waveforms": waveforms, "sample_counts": sample_counts}
    logits, probabilities = session.run(None, {each.name: feed[each.name].numpy() for each in session.get_inputs()})
    predictor = Predictor(model)
    for place, clip in enumerate(clips):
        assert logits[place] == pytest.approx(predictor(*clip).numpy(), abs=2e-4)
        expected = predictor.answer(*clip)["probabilities"]
        assert dict(zip(LABELS, probabilities[place].tolist(), strict=True)) == pytest.approx(expected, abs=1e-4)


@pytest.fixture(scope="module")
def clip(clips):
    loaded = tvlt_fast.load_clip(next(clips.parent.rglob("*.mp4")), end=1.0, num_frames=4, size=(48, 80))
    return loaded.frames, loaded.waveform


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """A model with `classify`'s architecture, and the file that the command makes of it."""
    folder = tmp_path_factory.mktemp("onnx")
    torch.manual_seed(0)
    model = model_of(CLASSIFY, task="classify", init=str(folder / "private"))
    model.save_pretrained(folder / "weights")
    cli("export", folder / "weights", "--format", "onnx", "--out", folder / "model.onnx")
    return model, folder / "model.onnx"


def test_any_number_of_clips_of_any_lengths(classifier, clip):
    model, path = classifier
    session = onnxruntime.InferenceSession(path)
    frames, waveform = clip
    silent, sound_file, image = (frames, waveform[:0]), (frames[:0], waveform), (frames[:1], waveform[:300])
    for batch in ([clip], [silent], [sound_file], [image], [image, clip, silent, sound_file, (frames, 0 * waveform)]):
        assert_predictors_answers(session, model, batch)


def test_the_metadata_has_the_labels_and_recipe_and_no_local_path(classifier):
    _model, path = classifier
    metadata = onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map
    assert json.loads(metadata["labels"]) == LABELS
    assert json.loads(metadata["recipe"]).items() >= (CLIPS | {"task": "classify", "sample_rate": 44_100}).items()
    for folder in (path.parent, Path(tvlt_fast.__file__).parent, Path(torch.__file__).parent):
        assert str(folder).encode() not in path.read_bytes()


def test_sound_alone_with_several_labels_and_cls(clip, tmp_path):
    model = model_of({"audio_patch": "2x128"}, modality="audio", multi_label=True)
    session = exported(model, tmp_path / "model.onnx")
    assert [each.name for each in session.get_inputs()] == ["waveforms", "sample_counts"]
    assert_predictors_answers(session, model, [clip, (clip[0], clip[1][:5000]), (clip[0], clip[1][:1])])


@pytest.mark.parametrize(
    ("labels", "recipe", "activation"),
    [([], {}, "sigmoid"), (["sentiment"], {"task": "sentiment"}, "none"), (LABELS, {"task": "emotion"}, "sigmoid")],
)
def test_probabilities_follow_the_task(labels, recipe, activation):
    model = Tvlt.untrained(labels, **TINY)
    model.recipe = recipe
    assert onnx_graph._activation_of(model) == activation


def test_a_graph_that_gives_other_logits_is_not_written(classifier, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_graph, "_traced", lambda *_: classifier[1].read_bytes())
    tvlt_fast.export(classifier[0], tmp_path / "same.onnx", "onnx")
    with pytest.raises(WeightsError, match="logits differ"):
        tvlt_fast.export(model_of(CLASSIFY | {"motion_gain": 2.0}), tmp_path / "other.onnx", "onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["same.onnx"]


@pytest.mark.parametrize(
    ("config", "message"),
    [({"language": "text", "tokenizer": "hashed"}, "reads text"), ({"merge_threshold": 6.0}, "merge_threshold=0")],
)
def test_what_a_graph_cannot_hold_is_refused(config, message, tmp_path):
    with pytest.raises(WeightsError, match=message):
        tvlt_fast.export(model_of(config), tmp_path / "model.onnx", "onnx")
    assert not list(tmp_path.iterdir())


def test_a_missing_library_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(TvltError, match=r"onnxscript: pip install -e '.\[onnx\]'"):
        tvlt_fast.export(model_of({}), tmp_path / "model.onnx", "onnx")
