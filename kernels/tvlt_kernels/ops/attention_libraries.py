"""Other people's attention kernels, behind the reference's arguments. None of them makes the host wait."""

import functools
import importlib.metadata
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..backend import requirements
from ..backend.op import Backend, Problem, Requirement, needs_gradient
from ..device_code.launch import divide_up
from .attention_reference import parts, reference
from .attention_variants import AttentionVariant, is_even

LENGTH_BUCKET = 256


def varlen_attn(*arguments: Any) -> Any:
    from torch.nn.attention import varlen  # which imports the compiler, and so takes a second

    return varlen.varlen_attn(*arguments)


def _flash(q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor, cu_k: Tensor, max_q: int, max_k: int) -> Tensor:
    """FlashAttention-2 inside torch, by its own name, since `varlen_attn` may pick cuDNN."""
    return torch.ops.aten._flash_attention_forward(q, k, v, cu_q, cu_k, max_q, max_k, 0.0, False, False)[0]


def _efficient(q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor, cu_k: Tensor, max_q: int, max_k: int) -> Tensor:
    """torch's memory-efficient attention, the only kernel for packed sequences that runs on a T4 or a V100."""
    arguments = q[None], k[None], v[None], None, cu_q, cu_k, max_q, max_k, 0.0, 0, needs_gradient((q, k, v))
    return torch.ops.aten._efficient_attention_forward(*arguments)[0].squeeze(0)


def _flash_3(q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor, cu_k: Tensor, max_q: int, max_k: int) -> Tensor:
    import flash_attn_interface

    return flash_attn_interface.flash_attn_varlen_func(q, k, v, cu_q, cu_k, max_q, max_k)


def _xformers(q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor, cu_k: Tensor, max_q: int, max_k: int) -> Tensor:
    from xformers.ops import fmha

    # Its public constructors want the lengths on the host, and its kernels read only these on the device.
    queries = fmha.attn_bias._SeqLenInfo(cu_q, max_q, 0, [])
    keys = fmha.attn_bias._SeqLenInfo(cu_k, max_k, 0, [])
    blocks = fmha.attn_bias.BlockDiagonalMask(queries, keys)
    return fmha.memory_efficient_attention(q[None], k[None], v[None], blocks).squeeze(0)


def _cudnn(q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor, _cu_k: Tensor, max_q: int, _max_k: int) -> Tensor:
    """For self-attention only."""
    tokens = q.shape[0]
    sequences = cu_q.shape[0] - 1
    if is_even(tokens, sequences, max_q):
        batched = [part.unflatten(0, (sequences, max_q)).transpose(1, 2) for part in (q, k, v)]
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(batched[0], batched[1], batched[2]).transpose(1, 2).flatten(0, 1)
    # torch spends about 50 ms on a plan for each new size, so all three sizes are rounded up to buckets.
    cu_seqlens = _without_empty_sequences(cu_q, bucket(sequences))
    spare_rows = bucket(tokens + bucket(sequences)) - tokens
    q, k, v = (F.pad(part, (0, 0, 0, 0, 0, spare_rows)) for part in (q, k, v))
    max_len = divide_up(max_q, LENGTH_BUCKET) * LENGTH_BUCKET
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return varlen_attn(q, k, v, cu_seqlens, cu_seqlens, max_len, max_len)[:tokens]


def bucket(count: int) -> int:
    """The next of 8 sizes between one power of two and the next."""
    step = 1
    while 16 * step < count:
        step *= 2
    return divide_up(count, step) * step


def _without_empty_sequences(cu_seqlens: Tensor, sequences: int) -> Tensor:
    """cuDNN before 9.25 cannot take them. They, and new ones up to `sequences`, go last and get a spare row each."""
    lengths = F.pad(cu_seqlens.diff(), (0, sequences + 1 - cu_seqlens.shape[0]))
    order = (lengths == 0).to(torch.uint8).argsort(stable=True)
    return F.pad(lengths[order].clamp(min=1).cumsum(0, dtype=torch.int32), (1, 0))


def _cudnn_takes(problem: Problem) -> str | None:
    packing = AttentionVariant(*problem.variant).packing
    if packing == "even":
        return None
    if packing != "ragged":
        return "it is used for self-attention only"
    if torch.__version__ < "2.14" or requirements.architecture(problem.device) // 10 not in (9, 10):
        return "torch gives it sequences of mixed lengths only from 2.14 on, and only on sm_90 and sm_100"
    return None


def _needs_older_gpu(problem: Problem) -> str | None:
    if not requirements.is_nvidia_gpu(problem.device) or requirements.architecture(problem.device) >= 80:
        return "it is for NVIDIA GPUs before sm_80, which have no flash"
    return None if problem.dtype == torch.float16 else f"it does not take {problem.dtype}"


@functools.cache
def _why_xformers_cannot_run() -> str | None:
    """Its attention has moved to mslk, of which PyPI has only an empty placeholder."""
    if importlib.util.find_spec("xformers") is None:
        return "xFormers is not installed"
    needs_mslk = any(name.startswith("mslk") for name in importlib.metadata.requires("xformers") or ())
    if needs_mslk and importlib.util.find_spec("mslk") is None:
        index = f"https://download.pytorch.org/whl/cu{(torch.version.cuda or '').replace('.', '')}"
        return f"xFormers needs PyTorch's own build of mslk: pip install -U mslk --index-url {index}"
    return None


def _needs_hopper(problem: Problem) -> str | None:
    return None if requirements.architecture(problem.device) == 90 else "it needs sm_90"


def needs_any_order(problem: Problem) -> str | None:
    return "its backward is not deterministic" if AttentionVariant(*problem.variant).order == "fixed" else None


def _needs_plain_keys(problem: Problem) -> str | None:
    return "it takes no key weights" if AttentionVariant(*problem.variant).keys == "weighted" else None


def _backend(name: str, attend: Callable[..., Tensor], *own_requirements: Requirement) -> Backend:
    def run(
        packed: Tensor, queries: Tensor | None, cu_keys: Tensor, cu_queries: Tensor, max_keys: int, max_queries: int,
        qkv_bias: Tensor | None, key_weights: Tensor | None,
    ) -> Tensor:  # fmt: skip
        q, k, v = parts(packed, queries, qkv_bias)
        if q.shape[0] == 0 or k.shape[0] == 0:
            return reference(packed, queries, cu_keys, cu_queries, max_keys, max_queries, qkv_bias, key_weights)
        return attend(q, k, v, cu_queries, cu_keys, max_queries, max_keys)

    return Backend(name, "library", run, (*own_requirements, _needs_plain_keys))


_HAS_FLASH_3 = requirements.needs_module("flash_attn_interface", "FlashAttention-3 is not installed")
_MODERN = requirements.needs_gpu, requirements.needs_half
LIBRARIES = (
    _backend("flash", _flash, *_MODERN),
    _backend("cudnn", _cudnn, *_MODERN, needs_any_order, _cudnn_takes),
    _backend("flash-3", _flash_3, *_MODERN, needs_any_order, _needs_hopper, _HAS_FLASH_3),
    _backend("xformers", _xformers, *_MODERN, needs_any_order, lambda _problem: _why_xformers_cannot_run()),
    _backend("efficient", _efficient, _needs_older_gpu),
)
