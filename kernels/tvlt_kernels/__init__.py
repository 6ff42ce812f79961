"""Fused ops for transformers over packed video and audio patches. See docs/ops.md."""

from .backend.choice import active_backend, backend_choices, recorded_choices, use_backend
from .mel import BANDS, HOP, SAMPLE_RATE, count_mel_frames
from .ops.add_layer_norm import add_layer_norm
from .ops.add_layer_norm_folded import Folded, add_layer_norm_folded
from .ops.attention import attention, qkv_attention, subset_attention
from .ops.linear import linear
from .ops.log_mel import log_mel
from .ops.masked_mse import masked_mse
from .ops.mlp import ACTIVATIONS, mlp
from .ops.packing import cumulative_lengths
from .ops.patch_embedding import patch_embedding
from .ops.unmask import unmask
from .tensors import host_lengths, to_device
from .working_weights import fused_gradient_accumulation

__all__ = [
    "ACTIVATIONS",
    "BANDS",
    "HOP",
    "SAMPLE_RATE",
    "Folded",
    "active_backend",
    "add_layer_norm",
    "add_layer_norm_folded",
    "attention",
    "backend_choices",
    "count_mel_frames",
    "cumulative_lengths",
    "fused_gradient_accumulation",
    "host_lengths",
    "linear",
    "log_mel",
    "masked_mse",
    "mlp",
    "patch_embedding",
    "qkv_attention",
    "recorded_choices",
    "subset_attention",
    "to_device",
    "unmask",
    "use_backend",
]
