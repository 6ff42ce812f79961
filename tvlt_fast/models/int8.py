"""A pre-norm transformer block in int8, for inference on a CPU. Our models and `accelerate` both run this one."""

import functools
import logging
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

import tvlt_kernels as ops

from .packing import Packing, Subset

logger = logging.getLogger("tvlt_fast")
# What follows attention is done for this many tokens a thread at a time, so that the MLP's sums stay in the cache.
CHUNK_TOKENS = 768


@functools.cache
def can_run(device: torch.device) -> bool:
    """Whether int8 is the fastest that this device offers. If our kernels cannot run, it says once what does."""
    obstacle = ops.int8_obstacle() if device.type == "cpu" else "int8 is for CPUs"
    if obstacle is None:
        return True
    if device.type == "cpu" and torch.cpu._is_vnni_supported() and not has_fast_bf16(device):
        logger.warning("Only the matrix products run in int8, which is slower: %s", obstacle)
        return True
    logger.warning("Running in %s, not in int8: %s", "bf16" if has_fast_bf16(device) else "float32", obstacle)
    return False


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def _float32(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach().float()


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor
    eps: float

    @classmethod
    def of(cls, norm: nn.LayerNorm) -> Self:
        weight = norm.weight.detach().float()
        return cls(weight, torch.zeros_like(weight) if norm.bias is None else norm.bias.detach().float(), norm.eps)


class Linear(NamedTuple):
    weight: ops.Quantized
    bias: Tensor | None

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor | None) -> Self:
        return cls(ops.quantize(weight.detach().float()), _float32(bias))

    def outputs(self, start: int, end: int | None = None) -> "Linear":
        weight = ops.Quantized(self.weight.values[start:end], self.weight.scales[start:end])
        return Linear(weight, None if self.bias is None else self.bias[start:end])


class Int8Block(NamedTuple):
    """A block's weights, as they were when it was made."""

    attention_norm: Norm
    qkv: Linear
    projection: Linear
    mlp_norm: Norm
    up: Linear
    down: Linear
    heads: int
    activation: str

    def __call__(
        self, tokens: Tensor, packing: Packing, subset: Subset | None = None, qk_scale: Tensor | None = None
    ) -> Tensor:
        """From [tokens, width] to the float32 outputs of all tokens, or of the subset's."""
        tokens = tokens.float()
        _stream, normed = ops.add_norm_quantize(tokens, None, *self.attention_norm)
        queries: Tensor | ops.Product
        kv: Tensor | ops.Product
        queries, kv = self._queries_and_kv(normed, subset)
        if qk_scale is not None:
            queries = self._scaled(queries, qk_scale if subset is None else qk_scale[subset.rows])
            kv = self._scaled(kv, qk_scale)
        cu_queries = (packing if subset is None else subset.packing).cu_seqlens
        attended = ops.int8_attention(queries, cu_queries, kv, packing.cu_seqlens, self.heads, packing.key_weights)
        return self.after_attention(tokens if subset is None else tokens[subset.rows], attended)

    def attending_by(self, attend: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
        """The same with any attention in floats, from [tokens, 3, heads, dim] to [tokens, heads, dim]."""
        tokens = tokens.float()
        _stream, normed = ops.add_norm_quantize(tokens, None, *self.attention_norm)
        qkv = ops.int8_linear(normed, *self.qkv).dequantized().unflatten(1, (3, self.heads, -1))
        return self.after_attention(tokens, attend(qkv).flatten(1).float())

    def after_attention(self, residual: Tensor, attended: Tensor) -> Tensor:
        chunks = max(round(len(residual) / (CHUNK_TOKENS * torch.get_num_threads())), 1)
        if chunks == 1:
            return self._project_and_mlp(residual, attended)
        return torch.cat(list(map(self._project_and_mlp, residual.chunk(chunks), attended.chunk(chunks))))

    def _project_and_mlp(self, residual: Tensor, attended: Tensor) -> Tensor:
        projected = ops.int8_linear(ops.quantize(attended), *self.projection)
        stream, normed = ops.add_norm_quantize(residual, projected, *self.mlp_norm)
        hidden = ops.quantize(ops.int8_linear(normed, *self.up), self.activation)
        return ops.add_product(stream, ops.int8_linear(hidden, *self.down))

    def _queries_and_kv(self, normed: ops.Quantized, subset: Subset | None) -> tuple[ops.Product, ops.Product]:
        width = len(self.qkv.weight.scales) // 3
        if subset is None:
            qkv = ops.int8_linear(normed, *self.qkv)
            return qkv.columns(0, width), qkv.columns(width)
        asking = ops.Quantized(normed.values[subset.rows], normed.scales[subset.rows])
        return ops.int8_linear(asking, *self.qkv.outputs(0, width)), ops.int8_linear(normed, *self.qkv.outputs(width))

    def _scaled(self, product: ops.Product, qk_scale: Tensor) -> Tensor:
        """Multiply the first channels of each head of the queries, or of the keys and not the values."""
        x = product.dequantized()
        head_dim = len(self.qkv.weight.scales) // (3 * self.heads)
        x.unflatten(1, (-1, head_dim))[:, : self.heads, : qk_scale.shape[1]].mul_(qk_scale[:, None])
        return x
