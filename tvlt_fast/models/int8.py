"""A pre-norm transformer block in int8, for inference on a CPU. Our models and `accelerate` both run this one."""

import functools
import logging
import threading
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

import tvlt_kernels as ops

from .packing import Packing, Subset, split_sequences

logger = logging.getLogger("tvlt_fast")
CHUNK_TOKENS = 2100  # for each thread. A batch goes through a block in parts of this size, which stay in the cache.
KEPT_SUMS = 2**25  # the most that a thread keeps room for between calls

_own = threading.local()


@functools.cache
def can_run(device: torch.device) -> bool:
    """Whether int8 is the fastest that this device offers. If our kernels cannot run, it says once what does."""
    if device.type != "cpu":
        logger.warning("int8 is for CPUs, so the GPU runs in its usual precision")
        return False
    obstacle = ops.int8_obstacle()
    if obstacle is None:
        return True
    if torch.cpu._is_vnni_supported() and not has_fast_bf16():
        logger.warning("Only the matrix products run in int8, which is slower: %s", obstacle)
        return True
    logger.warning("Running in %s, not in int8: %s", "bf16" if has_fast_bf16() else "float32", obstacle)
    return False


def is_faster_than_float32() -> bool:
    """On this CPU, whether in int8 itself or in the bf16 that takes its place."""
    return torch.cpu._is_vnni_supported() or has_fast_bf16()


def has_fast_bf16() -> bool:
    """Elsewhere a CPU emulates it, at a fifth of float32's speed."""
    return torch.cpu._is_avx512_bf16_supported()


def _room_for_sums(rows: int, columns: int) -> Tensor | None:
    """Reuse one buffer. The first write to newly allocated pages takes as long as the product itself."""
    count = rows * columns
    if count > KEPT_SUMS:
        return None
    if not hasattr(_own, "sums") or _own.sums.numel() < count:
        with torch.inference_mode(False):
            _own.sums = torch.empty(count, dtype=torch.int32, device="cpu")
    return _own.sums.as_strided((rows, columns), (columns, 1))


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
        return cls(ops.quantize(weight.detach().float()), None if bias is None else bias.detach().float())

    def __call__(self, x: ops.Quantized) -> ops.Product:
        """The result lasts until this thread's next call of any such layer."""
        return ops.int8_linear(x, self.weight, self.bias, _room_for_sums(x.scales.numel(), self.weight.scales.numel()))

    def times(self, factors: Tensor) -> "Linear":
        """Multiply each output by a factor, as a layer scale does."""
        weight = ops.Quantized(self.weight.values, self.weight.scales * factors)
        return Linear(weight, None if self.bias is None else self.bias * factors)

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
        limit = CHUNK_TOKENS * torch.get_num_threads()
        if len(tokens) <= limit or len(packing.cu_seqlens) <= 2:
            return self._run(tokens.float(), packing, subset, qk_scale)
        outputs = []
        for rows, own_packing, own_subset in split_sequences(packing, subset, limit):
            own_scale = None if qk_scale is None else qk_scale[rows]
            outputs.append(self._run(tokens[rows].float(), own_packing, own_subset, own_scale))
        return torch.cat(outputs)

    def attending_by(self, attend: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
        """The same with any attention in floats, from [tokens, 3, heads, dim] to [tokens, heads, dim]."""
        tokens = tokens.float()
        _stream, normed = ops.add_norm_quantize(tokens, None, *self.attention_norm)
        qkv = self.qkv(normed).dequantized().unflatten(1, (3, self.heads, -1))
        return self._after_attention(tokens, attend(qkv).flatten(1).float())

    def _run(self, tokens: Tensor, packing: Packing, subset: Subset | None, qk_scale: Tensor | None) -> Tensor:
        _stream, normed = ops.add_norm_quantize(tokens, None, *self.attention_norm)
        width = self.qkv.weight.scales.numel() // 3
        queries: Tensor | ops.Product
        kv: Tensor | ops.Product
        if subset is None:
            qkv = self.qkv(normed)
            queries = qkv.columns(0, width)
            kv = qkv.columns(width)
        else:
            tokens = tokens[subset.rows]
            asking = ops.Quantized(normed.values[subset.rows], normed.scales[subset.rows])
            queries = self.qkv.outputs(0, width)(asking).dequantized()
            kv = self.qkv.outputs(width)(normed)
        if qk_scale is not None:
            queries = self._scaled(queries, width, qk_scale if subset is None else qk_scale[subset.rows])
            kv = self._scaled(kv, width, qk_scale)
        cu_queries = (packing if subset is None else subset.packing).cu_seqlens
        attended = ops.int8_attention(queries, cu_queries, kv, packing.cu_seqlens, self.heads, packing.key_weights)
        return self._after_attention(tokens, attended)

    def _after_attention(self, residual: Tensor, attended: Tensor) -> Tensor:
        stream, normed = ops.add_norm_quantize(residual, self.projection(ops.quantize(attended)), *self.mlp_norm)
        hidden = ops.quantize(self.up(normed), self.activation)
        return ops.add_dequantize(stream, self.down(hidden))

    def _scaled(self, x: Tensor | ops.Product, width: int, qk_scale: Tensor) -> Tensor:
        """Multiply the first channels of each head of the queries, or of the keys and not the values."""
        x = x.dequantized() if isinstance(x, ops.Product) else x
        x[:, :width].unflatten(1, (self.heads, -1))[:, :, : qk_scale.shape[1]].mul_(qk_scale[:, None])
        return x
