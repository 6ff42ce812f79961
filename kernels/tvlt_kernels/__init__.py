"""Fused ops for transformers over packed video and audio patches. See docs/ops.md."""

from .backend.choice import backend_choices, use_backend
from .mel import BANDS, HOP, SAMPLE_RATE, count_mel_frames
from .ops.add_layer_norm import add_layer_norm
from .ops.attention import attention, cumulative_lengths, subset_attention
from .ops.log_mel import log_mel
from .ops.masked_mse import masked_mse
from .ops.mlp import mlp
from .ops.patch_embedding import patch_embedding
from .ops.unmask import unmask
from .tensors import host_lengths, to_device

__all__ = [
    "BANDS",
    "HOP",
    "SAMPLE_RATE",
    "add_layer_norm",
    "attention",
    "backend_choices",
    "count_mel_frames",
    "cumulative_lengths",
    "host_lengths",
    "log_mel",
    "masked_mse",
    "mlp",
    "patch_embedding",
    "subset_attention",
    "to_device",
    "unmask",
    "use_backend",
]
