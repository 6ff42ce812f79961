"""RoBERTa's tensors under MERLOT's names.

RoBERTa normalises after each branch and MERLOT before it, so each norm moves to the branch that reads its output.
The residual stream then goes unnormalised: the result is near RoBERTa's function, but not equal to it.
"""

import json

import torch
from torch import Tensor

from ...errors import WeightsError
from ..tokenizer import Tokenizer
from ..weights.language_models import file_of, read_tensors

BASE = "FacebookAI/roberta-base"
BASE_SHAPE = (768, 12, 12)  # width, depth and heads
FIRST_PLACE = 2  # RoBERTa's positions start after its padding id
LAYERS = {
    "projection": "attention.output.dense",
    "mlp_norm": "attention.output.LayerNorm",
    "up": "intermediate.dense",
    "down": "output.dense",
}


def fill(own: dict[str, Tensor], source: str, shape: tuple[int, int, int], ids: dict[str, int]) -> None:
    """Write into `own`, a MERLOT's state dict. `ids` are its tokens'; those that RoBERTa lacks stay as they are."""
    try:
        config = json.loads(file_of(source, "config.json").read_bytes())
        their_shape = config["hidden_size"], config["num_hidden_layers"], config["num_attention_heads"]
        if their_shape != shape:
            raise WeightsError(f"{source} has width, depth and heads {their_shape}, and this model {shape}")
        theirs = {name.removeprefix("roberta."): tensor for name, tensor in read_tensors(source).items()}
        _fill_layers(own, theirs, config["num_hidden_layers"])
        their_ids = Tokenizer(str(file_of(source, "tokenizer.json")), config["vocab_size"]).ids()
        _fill_tables(own, theirs, ids, their_ids)
    except KeyError as error:
        raise WeightsError(f"{source} is not a RoBERTa with its masked-word head: it has no {error}") from error
    except (ValueError, RuntimeError) as error:
        raise WeightsError(f"{source} cannot start the joint encoder: {error}") from error


def _fill_layers(own: dict[str, Tensor], theirs: dict[str, Tensor], depth: int) -> None:
    norms = ["embeddings.LayerNorm", *(f"encoder.layer.{layer}.output.LayerNorm" for layer in range(depth))]
    modules = {
        "joint_words.norm": [norms[0]],
        "lone_words.norm": [norms[0]],
        "joint.norm": [norms[-1]],
        "word_head.0": ["lm_head.dense"],
        "word_head.2": ["lm_head.layer_norm"],
    }
    for layer in range(depth):
        block = f"joint.blocks.{layer}"
        their_block = f"encoder.layer.{layer}"
        modules[f"{block}.attention_norm"] = [norms[layer]]
        modules[f"{block}.qkv"] = [f"{their_block}.attention.self.{part}" for part in ("query", "key", "value")]
        modules |= {f"{block}.{name}": [f"{their_block}.{their_name}"] for name, their_name in LAYERS.items()}
    for name, parts in modules.items():
        for kind in ("weight", "bias"):
            own[f"{name}.{kind}"].copy_(torch.cat([theirs[f"{part}.{kind}"] for part in parts]))


def _fill_tables(
    own: dict[str, Tensor], theirs: dict[str, Tensor], ids: dict[str, int], their_ids: dict[str, int]
) -> None:
    shared = [token for token in ids if token in their_ids]
    rows = [ids[token] for token in shared]
    their_rows = [their_ids[token] for token in shared]
    own["words.weight"][rows] = theirs["embeddings.word_embeddings.weight"][their_rows].float()
    own["word_bias"][rows] = theirs["lm_head.bias"][their_rows].float()
    places = theirs["embeddings.position_embeddings.weight"][FIRST_PLACE:]
    places = places + theirs["embeddings.token_type_embeddings.weight"][0]
    for name in ("joint_words.places", "lone_words.places"):
        own[name][: len(places)] = places[: len(own[name])]
