"""Weights by the names, revisions and layouts under which they are published."""

import json
import re

import huggingface_hub
import pytest
import safetensors.torch
import torch

from tests.models.support import SMALL, as_released, random_yardstick
from tests.models.test_weights import assert_same_weights
from tvlt_fast import Tvlt, TvltConfig, WeightsError
from tvlt_fast.models.weights.hub import AUTHORS_FILES


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A folder that stands for the hub, as OWNER/NAME/REVISION/FILE. What is fetched is copied, as to its cache."""

    def download(repository, file, revision=None):
        place = f"{repository}/{revision or 'main'}/{file}"
        (tmp_path / "cache" / place).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "cache" / place).write_bytes((tmp_path / "hub" / place).read_bytes())
        return str(tmp_path / "cache" / place)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "hub"


@pytest.mark.parametrize("file", AUTHORS_FILES)
@pytest.mark.parametrize(
    "name",
    ["{}", "TVLT/models/{}", "hf://TVLT/models/{}", "https://huggingface.co/TVLT/models/resolve/main/{}?download=true"],
)
def test_the_authors_files_can_be_named(hub, tmp_path, name, file):
    (hub / "TVLT/models/main").mkdir(parents=True)
    (tmp_path / "TVLT").mkdir()  # a clone of their code
    torch.save(as_released(random_yardstick().state_dict()), hub / "TVLT/models/main" / file)
    assert_same_weights(Tvlt.from_pretrained(name.format(file)), Tvlt.from_pretrained(hub / "TVLT/models/main" / file))


def test_a_revision_or_a_subfolder_is_fetched(hub):
    models = {place: Tvlt(TvltConfig(**SMALL)) for place in ("main", "v1.0", "main/best", "refs/pr/2")}
    for place, model in models.items():
        model.save_pretrained(hub / "lab/tvlt" / place)
    assert_same_weights(Tvlt.from_pretrained("lab/tvlt", revision="v1.0"), models["v1.0"])
    for name, place in {
        "lab/tvlt": "main",
        "lab/tvlt@v1.0": "v1.0",
        "lab/tvlt@refs/pr/2": "refs/pr/2",
        "hf://lab/tvlt/best": "main/best",
        "https://huggingface.co/lab/tvlt/tree/v1.0": "v1.0",
        "https://huggingface.co/lab/tvlt/blob/main/best/model.safetensors": "main/best",
    }.items():
        assert_same_weights(Tvlt.from_pretrained(name), models[place])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("TVLT/models", "name one of TVLT.ckpt, TVLT-MOSEI-SA.ckpt"),
        ("runs/base/last.ckpt", "does not exist; if it is on Hugging Face, write hf://runs/base/last.ckpt"),
        ("https://example.com/a/b.ckpt", "does not exist"),
        ("lab/tvlt@v9", "at v9 is not a local path, and Hugging Face did not supply it"),
    ],
)
def test_a_name_that_leads_nowhere_is_explained(hub, name, message):
    with pytest.raises(WeightsError, match=message):
        Tvlt.from_pretrained(name)


@pytest.fixture
def mae(hub):
    """A small MAE's folder, and the model that it gives."""
    transformers = pytest.importorskip("transformers", reason="transformers is not installed")
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 1, "intermediate_size": 256}
    sizes |= {f"decoder_{name}": size for name, size in sizes.items()}
    theirs = transformers.ViTMAEForPreTraining(transformers.ViTMAEConfig(**sizes))
    theirs.save_pretrained(hub / "lab/mae/main")
    return theirs, hub / "lab/mae/main"


def load_seeded(source):
    torch.manual_seed(0)  # for what an MAE lacks
    return Tvlt.from_pretrained(source)


def test_weights_in_several_files(hub, mae):
    theirs, whole = mae
    theirs.save_pretrained(hub / "lab/mae/split", max_shard_size="300KB")
    parts = sorted((hub / "lab/mae/split").glob("*.safetensors"))
    assert len(parts) > 2
    for source in (hub / "lab/mae/split", "lab/mae@split"):
        assert_same_weights(load_seeded(source), load_seeded(whole))
    parts[1].unlink()
    with pytest.raises(WeightsError, match=f"lists {parts[1].name}, which is not beside it"):
        Tvlt.from_pretrained(hub / "lab/mae/split")
    index = hub / "lab/mae/split/model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "../main/model.safetensors"}}))
    with pytest.raises(WeightsError, match="not a file of weights beside it"):
        Tvlt.from_pretrained(index.parent)


def test_an_mae_loads_whole_as_any_transformers_names_it(mae):
    """Version 5 has one set of names in memory and another in its files. Both are made here from either's."""
    theirs, folder = mae
    expected = load_seeded(folder)
    assert (expected.config.decoder_depth, expected.load_report.unused) == (2, [])
    saved = safetensors.torch.load_file(folder / "model.safetensors")
    saved = {name: tensor.clone() for name, tensor in saved.items()}

    def renamed(*changes):
        tensors = saved
        for pattern, replacement in changes:
            tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
        torch.save(tensors, "renamed.pt")
        return "renamed.pt"

    def assert_loads_whole(path):
        torch.manual_seed(0)
        assert_same_weights(Tvlt.from_pretrained(path), expected)

    assert_loads_whole(renamed(("decoder_layers", "decoder_encoder.layer")))
    in_memory = [(r"decoder_encoder\.layer", "decoder_layers"), (r"vit\.encoder\.layer", "vit.layers")]
    in_memory += [(r"attention\.(q|k|v)(uery|ey|alue)", r"\1_proj"), (r"attention\.output\.dense", "attention.o_proj")]
    in_memory += [(r"intermediate\.dense", "mlp.fc1"), (r"output\.dense", "mlp.fc2")]
    assert_loads_whole(renamed(*in_memory))
    torch.save(theirs.state_dict(), "state.pt")
    assert_loads_whole("state.pt")
    with pytest.raises(WeightsError, match="a decoder whose layers have names that we do not know"):
        Tvlt.from_pretrained(renamed((r"decoder_(layers|encoder\.layer)", "stages")))
    theirs.vit.save_pretrained("encoder")
    assert_same_weights(Tvlt.from_pretrained("encoder").encoder, expected.encoder)
