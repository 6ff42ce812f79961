"""Fused ops for transformers over packed video and audio patches. See docs/ops.md."""

from .backend.cache import cache_folder
from .backend.choice import active_backend, backend_choices, recorded_choices, use_backend
from .backend.measure import matmul_flops_per_second
from .backend.op import Draw, Op
from .backend.scoring import Score, is_out_of_memory
from .backend.survey import survey
from .backend.trial import Choice
from .device_code.avx512 import has_cpu_extension
from .device_code.avx512 import obstacle as int8_obstacle
from .device_code.log_mel import has_cuda_extension
from .mel import BANDS, HOP, SAMPLE_RATE, STYLES, count_mel_frames
from .ops.add_layer_norm import add_branch, add_layer_norm
from .ops.add_layer_norm_folded import Folded, add_layer_norm_folded
from .ops.attention import attention, qkv_attention, subset_attention
from .ops.dot_products import dot_products
from .ops.int8 import Product, Quantized, add_dequantize, add_norm_quantize, int8_linear, quantize
from .ops.int8_attention import int8_attention
from .ops.linear import linear
from .ops.log_mel import log_mel
from .ops.masked_mse import masked_mse
from .ops.mlp import ACTIVATIONS, mlp
from .ops.packing import cumulative_lengths
from .ops.patch_embedding import patch_embedding
from .ops.patches import gather_patches
from .ops.unmask import unmask
from .tensors import FLOATS, Lengths, check_tensor, check_values, compute_dtype, host_lengths, to_device
from .working_weights import fused_gradient_accumulation

__all__ = [
    "ACTIVATIONS",
    "BANDS",
    "FLOATS",
    "HOP",
    "SAMPLE_RATE",
    "STYLES",
    "Choice",
    "Draw",
    "Folded",
    "Lengths",
    "Op",
    "Product",
    "Quantized",
    "Score",
    "active_backend",
    "add_branch",
    "add_dequantize",
    "add_layer_norm",
    "add_layer_norm_folded",
    "add_norm_quantize",
    "attention",
    "backend_choices",
    "cache_folder",
    "check_tensor",
    "check_values",
    "compute_dtype",
    "count_mel_frames",
    "cumulative_lengths",
    "dot_products",
    "fused_gradient_accumulation",
    "gather_patches",
    "has_cpu_extension",
    "has_cuda_extension",
    "host_lengths",
    "int8_attention",
    "int8_linear",
    "int8_obstacle",
    "is_out_of_memory",
    "linear",
    "log_mel",
    "masked_mse",
    "matmul_flops_per_second",
    "mlp",
    "patch_embedding",
    "qkv_attention",
    "quantize",
    "recorded_choices",
    "subset_attention",
    "survey",
    "to_device",
    "unmask",
    "use_backend",
]
