import pytest
import torch

from tests.models.support import SMALL
from tests.tasks.support import task_of
from tvlt_fast import Tvlt, TvltConfig
from tvlt_fast.errors import SettingError
from tvlt_fast.models.tokenizer import Tokenizer
from tvlt_fast.models.vatt import Vatt
from tvlt_fast.tasks.inputs import subwords

tokenizers = pytest.importorskip("tokenizers", reason="tokenizers is not installed")


def test_a_tokenizer_travels_with_the_weights_and_text_never_becomes_special(tmp_path):
    words = ["[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "disc", "[", "]", "MASK"]
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "[UNK]"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    made.add_special_tokens(words[:4])
    made.save(str(file := tmp_path / "mine.json"))
    config = TvltConfig(**SMALL, language="text", tokenizer=str(file), vocabulary=9, max_text_tokens=6)
    Tvlt(config).save_pretrained(tmp_path / "model")
    with pytest.raises(SettingError, match="needs a vocabulary of 9, not 8"):
        Tokenizer(str(file), 8)
    file.unlink()
    text = subwords(Tvlt.from_pretrained(tmp_path / "model"), ["red [MASK] disc", "", "disc"])
    assert text.ids.tolist() == [[1, 4, 6, 8, 7, 2], [-1] * 6, [1, 5, 2, -1, -1, -1]]


@pytest.mark.parametrize(("recipe", "expected"), [("pretrain", [7592]), ("merlot", [31_473]), ("reserve", [7602])])
def test_the_default_tokenizers_fit_their_tables(recipe, expected):
    fields = {"pretrain": {"language": "text"}, "merlot": {"joint_init": "none"}, "reserve": {}}[recipe]
    with torch.device("meta"):
        model = task_of(recipe, init="", **fields).model
    try:
        assert model.tokenizer.encode("hello") == expected
    except SettingError as error:
        if "cannot be loaded" not in str(error):
            raise
        pytest.skip("the tokenizer cannot be downloaded")


def test_vatt_takes_its_words_from_a_word2vec_file(tmp_path):
    (file := tmp_path / "words.vec").write_text("3 2\nRed 1 2\nred 9 9\ndisc 3 4\n")
    task_of("vatt-tiny", word_vectors=str(file), word_width=2).model.save_pretrained(tmp_path / "model")
    with pytest.raises(SettingError, match="has 2 numbers, and word_width is 32"):
        task_of("vatt-tiny", word_vectors=str(file))
    file.unlink()
    model = Vatt.from_pretrained(tmp_path / "model")
    assert model.words.weight[model.tokenizer.encode("a RED disc")].tolist() == [[0, 0], [1, 2], [3, 4]]
