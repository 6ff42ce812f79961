"""Where other projects keep the layers of a pre-norm transformer block. A new family is a new entry in LAYOUTS."""

import dataclasses
from typing import Any

from torch import nn


@dataclasses.dataclass(frozen=True)
class Layout:
    """Dotted paths from the block. They only say where to look: the probe finds out what the block computes."""

    norms: tuple[str, str]
    qkv: tuple[str, ...]  # one fused linear layer, or three
    projection: str
    mlp: tuple[str, str]
    heads: tuple[str, ...]  # the first of these that exists
    qkv_weight: str = ""  # where it is a bare parameter, in place of `qkv`
    qkv_biases: tuple[str, ...] = ()  # where they are not the layers' own
    # The rest need not exist in every block.
    scales: tuple[str, str] = ("", "")  # each branch's layer scale
    attention_dropouts: tuple[str, ...] = ()  # what a branch then goes through: a module, or a dropout rate
    mlp_dropouts: tuple[str, ...] = ()
    batch_first: str = ""  # a flag; where it is false, tokens are [length, batch, width]
    mask: str = ""  # the parameter of `forward` that hides keys, if not the one after the tokens
    clamps_fp16: bool = False

    @property
    def linears(self) -> tuple[str, ...]:
        return *self.qkv, self.projection, *self.mlp

    @property
    def dropouts(self) -> tuple[str, ...]:
        return self.attention_dropouts + self.mlp_dropouts


_VIT_4 = Layout(
    norms=("layernorm_before", "layernorm_after"),
    qkv=("attention.attention.query", "attention.attention.key", "attention.attention.value"),
    projection="attention.output.dense",
    mlp=("intermediate.dense", "output.dense"),
    heads=("attention.attention.num_attention_heads",),
    qkv_biases=("attention.attention.q_bias", "attention.attention.k_bias", "attention.attention.v_bias"),
    attention_dropouts=("attention.output.dropout",),
    mlp_dropouts=("output.dropout",),
)
_VIT_5 = Layout(
    norms=("layernorm_before", "layernorm_after"),
    qkv=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
    projection="attention.o_proj",
    mlp=("mlp.fc1", "mlp.fc2"),
    heads=("attention.num_attention_heads",),
    attention_dropouts=("dropout",),
    mlp_dropouts=("dropout",),
)
_DINOV2: dict[str, Any] = {
    "norms": ("norm1", "norm2"),
    "mlp": ("mlp.fc1", "mlp.fc2"),
    "scales": ("layer_scale1.lambda1", "layer_scale2.lambda1"),
    "attention_dropouts": ("attention.output.dropout", "drop_path"),
    "mlp_dropouts": ("drop_path",),
}
_CLIP = Layout(
    norms=("layer_norm1", "layer_norm2"),
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    projection="self_attn.out_proj",
    mlp=("mlp.fc1", "mlp.fc2"),
    heads=("self_attn.num_heads",),
)

LAYOUTS = {
    "timm's ViT": Layout(  # and TVLT's authors' code
        norms=("norm1", "norm2"),
        qkv=("attn.qkv",),
        projection="attn.proj",
        mlp=("mlp.fc1", "mlp.fc2"),
        heads=("attn.num_heads", "attn.heads", "num_heads", "heads"),
        scales=("ls1.gamma", "ls2.gamma"),
        attention_dropouts=("attn.proj_drop", "drop_path1", "drop_path"),
        mlp_dropouts=("mlp.drop2", "drop_path2", "drop_path"),
    ),
    "ViT in transformers 4": _VIT_4,
    "ViT in transformers 5": _VIT_5,
    "DINOv2 in transformers 4": dataclasses.replace(_VIT_4, **_DINOV2),
    "DINOv2 in transformers 5": dataclasses.replace(_VIT_5, **_DINOV2),
    "CLIP": _CLIP,  # and SigLIP
    "Whisper's encoder": dataclasses.replace(
        _CLIP,
        norms=("self_attn_layer_norm", "final_layer_norm"),
        mlp=("fc1", "fc2"),
        attention_dropouts=("dropout",),
        mlp_dropouts=("dropout",),
        clamps_fp16=True,
    ),
    "nn.TransformerEncoderLayer": Layout(
        norms=("norm1", "norm2"),
        qkv=(),
        qkv_weight="self_attn.in_proj_weight",
        qkv_biases=("self_attn.in_proj_bias",),
        projection="self_attn.out_proj",
        mlp=("linear1", "linear2"),
        heads=("self_attn.num_heads",),
        attention_dropouts=("dropout1",),
        mlp_dropouts=("dropout2",),
        batch_first="self_attn.batch_first",
        mask="src_key_padding_mask",
    ),
    "torchvision's ViT": Layout(
        norms=("ln_1", "ln_2"),
        qkv=(),
        qkv_weight="self_attention.in_proj_weight",
        qkv_biases=("self_attention.in_proj_bias",),
        projection="self_attention.out_proj",
        mlp=("mlp.0", "mlp.3"),
        heads=("self_attention.num_heads",),
        attention_dropouts=("dropout",),
        mlp_dropouts=("mlp.4",),
    ),
}


def find(block: nn.Module, path: str) -> Any:
    """What is at `path`, or None."""
    if not path:
        return None
    found: Any = block
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


def missing_parts(block: nn.Module, layout: Layout) -> list[str]:
    paths = *layout.norms, *layout.linears, layout.qkv_weight
    return [path for path in paths if path and find(block, path) is None]


def head_count(block: nn.Module, layout: Layout) -> int | None:
    for path in layout.heads:
        heads = find(block, path)
        if isinstance(heads, int):
            return heads
    return None


def is_batch_first(block: nn.Module, layout: Layout) -> bool:
    return not layout.batch_first or bool(find(block, layout.batch_first))
