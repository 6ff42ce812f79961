"""VATT's word vectors and MERLOT's joint encoder, as they start from Hugging Face's language models."""

import pytest
import torch
import torch.nn.functional as F

from tests.tasks.support import task_of
from tvlt_fast.errors import WeightsError
from tvlt_fast.models.merlot import Merlot, roberta
from tvlt_fast.models.merlot.model import END, MASK, START
from tvlt_fast.models.packing import plan_stack
from tvlt_fast.models.text import Text
from tvlt_fast.models.vatt import Vatt
from tvlt_fast.models.vatt.config import WORD_MODEL
from tvlt_fast.models.weights import hub, language_models

SMALL_VATT = {"width": 32, "depth": 1, "heads": 1, "text_width": 32, "text_depth": 1, "text_heads": 1}


def needs(source):
    try:
        language_models.file_of(source, "model.safetensors")
    except WeightsError:
        pytest.skip(f"{source} cannot be downloaded")


def forbid_downloads(monkeypatch):
    monkeypatch.setattr(hub.Address, "fetch", lambda *arguments: pytest.fail(f"fetched {arguments}"))


def test_vatts_default_words_lie_near_their_kin_and_are_stored(tmp_path, monkeypatch):
    needs(WORD_MODEL)
    Vatt.untrained(**SMALL_VATT).save_pretrained(tmp_path / "model")
    forbid_downloads(monkeypatch)
    model = Vatt.from_pretrained(tmp_path / "model")
    first = F.normalize(model.words.weight[model.tokenizer.encode("Dog car onion stir")])
    second = F.normalize(model.words.weight[model.tokenizer.encode("puppy vehicle garlic mix")])
    cosines = first @ second.T
    assert cosines.argmax(1).tolist() == [0, 1, 2, 3]
    assert cosines.diag().min() > 0.25  # random vectors give 0 +- 0.06


def test_vatt_is_not_silently_random_with_a_tokenizer_that_has_no_vectors():
    needs(WORD_MODEL)
    file = str(language_models.file_of(WORD_MODEL, "tokenizer.json"))
    with pytest.raises(WeightsError, match=r"gives no word vectors .* or to random"):
        Vatt.untrained(**SMALL_VATT, tokenizer=file)
    assert Vatt.untrained(**SMALL_VATT, tokenizer=file, word_vectors="random").tokenizer.encode("hello") == [7592]
    with pytest.raises(WeightsError, match="384 numbers, and word_width is 400"):
        Vatt.untrained(**SMALL_VATT, word_width=400)


@torch.no_grad()
def test_a_new_merlot_already_fills_in_masked_words():
    needs(roberta.BASE)
    model = Merlot.untrained(resnet_width=8, resnet_depths="1,1,1").eval()
    said = " first you need to put the flour and the sugar in a bowl, and then you add two eggs and a cup of milk."
    ids = torch.tensor([START, *model.tokenizer.encode(said), END])
    masked = torch.arange(4, len(ids) - 1, 4)
    text = Text(ids.index_fill(0, masked, MASK)[None])
    tokens, lengths = model.joint_words(text.look_up(model.words).tokens, text)
    logits = model.word_logits(model.joint(tokens, plan_stack(lengths, tokens.device)))
    assert F.cross_entropy(logits[masked], ids[masked]) < 4  # chance is 10.8
    assert torch.equal(model.lone_words(text.look_up(model.words).tokens, text).tokens, tokens)


def test_a_roberta_of_another_shape_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}')
    with pytest.raises(WeightsError, match=r"\(64, 2, 4\), and this model \(64, 2, 2\)"):
        task_of("merlot-tiny", joint_init=str(tmp_path))


@pytest.mark.parametrize("name", ["vatt", "merlot"])
def test_hashed_words_need_no_download_at_base_size(name, monkeypatch):
    forbid_downloads(monkeypatch)
    with torch.device("meta"):
        assert task_of(name, tokenizer="hashed").model.config.width == 768
