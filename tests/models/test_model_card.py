"""The model card, and uploading to a stand-in for the Hugging Face hub."""

import json
import socket
import threading

import huggingface_hub.constants
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from tests.models.local_hub import COMMIT, TOKEN, LocalHub
from tests.models.test_weights import assert_same_weights
from tests.tasks.support import train
from tvlt_fast import Tvlt, WeightsError
from tvlt_fast.files import read_json_lines
from tvlt_fast.models.weights.model_card import card_text

TINY = {"width": 32, "depth": 1, "heads": 1, "decoder_depth": 0, "audio_patch": "2x128"}


def blocks_of(card):
    """Each heading, as a Markdown reader sees it, with the JSON under it."""
    tokens = MarkdownIt().parse(card.split("---\n", 2)[2])
    blocks = {}
    for place, token in enumerate(tokens):
        if token.type == "heading_open":
            blocks[heading := tokens[place + 1].content] = None
        elif token.info == "json":
            blocks[heading] = json.loads(token.content)
    return blocks


def saved_card(model, folder, **options):
    model.save_pretrained(folder, **options)
    return (folder / "README.md").read_text()


@pytest.fixture(scope="module")
def run(clips, tmp_path_factory):
    folder = tmp_path_factory.mktemp("card")
    Tvlt.untrained(**TINY).save_pretrained(folder / "start")
    fields = {"steps": 2, "batch": 4, "save_every": 1, "num_frames": 1, "frame_height": 32, "frame_width": 32}
    return train("classify-tiny", clips, folder / "run", init=folder / "start", **TINY | fields)


@pytest.mark.parametrize(("weights", "step"), [("", 2), ("checkpoints/step-0000001", 1)])
def test_a_runs_card_has_its_labels_settings_and_scores(run, weights, step, tmp_path):
    card = saved_card(Tvlt.from_pretrained(run / weights), tmp_path)
    blocks = blocks_of(card)
    (logged,) = [
        row for row in read_json_lines(run / "metrics.jsonl") if row["step"] == step and "validation_loss" in row
    ]
    assert blocks["Labels"] == ["blue", "green", "red", "yellow"]
    assert blocks["Scores"]["loss"] == round(logged["validation_loss"], 4)
    assert blocks["Scores"]["top1"] == round(logged["validation_top1"], 4)
    assert f"8 validation rows, after step {step}" in card
    assert blocks["Architecture"]["width"] == blocks["Inputs and training"]["frame_width"] == 32
    assert huggingface_hub.ModelCard(card).data.pipeline_tag == "video-classification"
    assert str(run.parent) not in card
    assert not list(run.rglob("README.md"))


def test_a_changed_model_does_not_claim_the_runs_scores(run, tmp_path):
    tuned, other_clips = Tvlt.from_pretrained(run), Tvlt.from_pretrained(run)
    with torch.no_grad():
        tuned.cls_token.add_(0.01)
    other_clips.recipe["num_frames"] = 4
    for number, model in enumerate([tuned, other_clips, Tvlt.from_pretrained(run, merge_threshold=6.0)]):
        assert "Scores" not in blocks_of(saved_card(model, tmp_path / str(number)))
    assert blocks_of(saved_card(tuned, tmp_path / "given", scores={"top1": 0.5}))["Scores"] == {"top1": 0.5}


@given(st.lists(st.text(), min_size=1, max_size=4))
@example(["```", "\n```\n# Heading", "<b>bold</b>", "![a](b)", "---", "a|b", "007", "犬", "\udcff"])
def test_labels_stay_text(labels):
    card = card_text({"model": "tvlt", "config": TINY, "labels": labels}, 1, None, "lab/model").encode().decode()
    assert blocks_of(card) == {"TVLT classifier": None, "Use": None, "Labels": labels, "Architecture": TINY}


def test_the_users_own_readme_is_kept(tmp_path):
    (tmp_path / "README.md").write_text("Mine")
    assert saved_card(Tvlt.untrained(**TINY), tmp_path) == "Mine"


@pytest.fixture
def hub(monkeypatch):
    """The hub's library is pointed at the stand-in, and can look up no other host."""
    look_up = socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        assert host == "127.0.0.1"
        return look_up(host, *arguments, **options)

    with LocalHub() as server:
        monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("no_proxy", "*")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_an_upload_is_private_loads_again_and_holds_no_local_path(run, hub, tmp_path):
    model = Tvlt.from_pretrained(run)
    assert str(run.parent) in model.recipe["init"]
    assert model.push_to_hub("lab/colours", token=TOKEN) == f"{hub.url}/lab/colours/commit/{COMMIT}"
    (created,) = hub.created
    assert created.get("private") or created.get("visibility") == "private"  # by the library's version
    assert set(hub.files) == {"README.md", "config.json", "model.safetensors"}
    for name, content in hub.files.items():
        assert str(run.parent).encode() not in content
        (tmp_path / name).write_bytes(content)
    again = Tvlt.from_pretrained(tmp_path)
    assert_same_weights(again, model)
    assert (again.config, again.labels, again.clip_fields) == (model.config, model.labels, model.clip_fields)
    assert b'tvlt_fast.predict("lab/colours"' in hub.files["README.md"]
    assert "top1" in blocks_of(hub.files["README.md"].decode())["Scores"]


def test_a_local_tokenizer_is_uploaded_without_its_path(hub, tmp_path):
    tokenizers = pytest.importorskip("tokenizers", reason="tokenizers is not installed")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[UNK]": 0, "cat": 1}, "[UNK]"))
    words.save(str(tmp_path / "words.json"))
    model = Tvlt.untrained(**TINY, language="text", vocabulary=8, tokenizer=str(tmp_path / "words.json"))
    model.push_to_hub("lab/reader", token=TOKEN)
    (tmp_path / "words.json").unlink()
    for name, content in hub.files.items():
        assert str(tmp_path).encode() not in content
        (tmp_path / name).write_bytes(content)
    assert Tvlt.from_pretrained(tmp_path).tokenizer.encode("cat") == [1]


@pytest.mark.parametrize(
    ("repository", "token", "message"),
    [("lab/model", "hf_wrong", "(?s)401.*hf auth login"), ("model", TOKEN, "OWNER/NAME")],
)
def test_a_refused_upload_names_the_cause(hub, repository, token, message):
    with pytest.raises(WeightsError, match=message) as refusal:
        Tvlt.untrained(**TINY).push_to_hub(repository, token=token)
    assert token not in str(refusal.value)
    assert not hub.files
