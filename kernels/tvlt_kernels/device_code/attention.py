"""Launches flash attention over packed sequences of any lengths, forward and backward."""

from typing import Any

import torch
from torch import Tensor

from ..backend.op import Candidates, Config, Variant
from ..main_grad import bias_gradient, main_grad_of
from . import attention_backward as backward_kernels
from .attention_forward import attention_forward_kernel, forward_candidates
from .launch import contiguous, descriptor, divide_up, launch, read_configs
from .registration import RegisteredOp

FINISH_BLOCK_M = 128


def one_pass_candidates(variant: Variant, architecture: int) -> Candidates:
    head_dim = variant[0]
    return {
        "forward": forward_candidates(head_dim, architecture, tma=1, is_weighted="weighted" in variant),
        "key_gradient": backward_kernels.key_gradient_candidates(head_dim, architecture, one_pass=True),
    }


def two_pass_candidates(variant: Variant, architecture: int) -> Candidates:
    """Its defaults use no TMA, so that a card on which that fails still has a kernel."""
    head_dim = variant[0]
    return {
        "forward": forward_candidates(head_dim, architecture, tma=0, is_weighted="weighted" in variant),
        "key_gradient": backward_kernels.key_gradient_candidates(head_dim, architecture, one_pass=False),
        "query_gradient": backward_kernels.query_gradient_candidates(architecture),
    }


def _split_qkv(packed: Tensor, queries: Tensor | None) -> tuple[Tensor, ...]:
    """`packed` ends in keys and values, and starts with the queries unless those come separately."""
    return packed.unbind(1) if queries is None else (queries, *packed.unbind(1))


def _descriptors(config: Config, block: str, *tensors: Tensor | None) -> list[Any]:
    """One for each [rows, heads, dim] tensor, over tiles of `block` rows of a head; None for each without TMA."""
    return [
        descriptor(tensor.flatten(1), config[block], tensor.shape[2]) if config["TMA"] and tensor is not None else None
        for tensor in tensors
    ]


def _key_bias(key_weights: Tensor | None, head_dim: int) -> Tensor | None:
    """In the units of scores that are not scaled yet."""
    return None if key_weights is None else torch.xlogy(int(head_dim) ** 0.5, key_weights)


def _constants(head_dim: int, config: Config) -> dict[str, Any]:
    own = {name: value for name, value in config.items() if name != "TMA"}
    return {"DIM": head_dim, "SCALE": int(head_dim) ** -0.5} | own


@RegisteredOp
def attention(
    packed: Tensor, queries: Tensor | None, cu_keys: Tensor, cu_queries: Tensor, max_keys: int, max_queries: int,
    qkv_bias: Tensor | None, key_weights: Tensor | None, configs: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output and its log-sum-exp. `qkv_bias` is already in `packed`, and serves the backward."""
    q, k, v = _split_qkv(contiguous(packed), contiguous(queries))
    total_queries, heads, head_dim = q.shape
    out = q.new_empty(q.shape)
    lse = q.new_empty((heads, total_queries), dtype=torch.float32)
    config = read_configs(configs)["forward"]
    tiles = divide_up(max_queries, config["BLOCK_M"])
    k_desc, v_desc = _descriptors(config, "BLOCK_N", k, v)
    launch(
        attention_forward_kernel, (cu_keys.shape[0] - 1) * heads * tiles,
        q, k, v, _key_bias(key_weights, head_dim), k_desc, v_desc, out, lse,
        contiguous(cu_queries), contiguous(cu_keys),
        q.stride(0), k.stride(0), tiles, heads, total_queries, **_constants(head_dim, config),
    )  # fmt: skip
    return out, lse


@RegisteredOp
def attention_backward(
    d_out: Tensor, out: Tensor, lse: Tensor, packed: Tensor, queries: Tensor | None,
    cu_keys: Tensor, cu_queries: Tensor, key_weights: Tensor | None, max_keys: int, max_queries: int, configs: str,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The gradients of `packed` and of `queries` (empty if there are none), and rows that add up to the bias's."""
    q, k, v = _split_qkv(contiguous(packed), contiguous(queries))
    total_queries, heads, head_dim = q.shape
    sequences = cu_keys.shape[0] - 1
    d_out = contiguous(d_out)
    key_bias = _key_bias(key_weights, head_dim)
    cu_queries = contiguous(cu_queries)
    cu_keys = contiguous(cu_keys)
    d_packed = packed.new_empty(packed.shape)
    d_queries = q.new_empty(0 if queries is None else q.shape)
    d_q, d_k, d_v = _split_qkv(d_packed, None if queries is None else d_queries)

    key_config = read_configs(configs)["key_gradient"]
    query_config = read_configs(configs).get("query_gradient")  # which one pass does without
    block_m = query_config["BLOCK_M"] if query_config else FINISH_BLOCK_M
    query_tiles = divide_up(max_queries, block_m)
    query_programs = sequences * heads * query_tiles
    key_tiles = divide_up(max_keys, key_config["BLOCK_N"])
    alignment = backward_kernels.STATS_ALIGNMENT.value
    stats_stride = (divide_up(total_queries, alignment) + sequences) * alignment
    stats = lse.new_empty((heads, 2, stats_stride))
    d_q_sum = None if query_config else lse.new_empty(q.shape)
    partial_d_bias = lse.new_empty((sequences * query_tiles, 3 * heads * head_dim))
    launch(
        backward_kernels.attention_prepare_kernel, query_programs,
        out, d_out, lse, stats, d_q_sum, partial_d_bias, cu_queries,
        stats_stride, query_tiles, heads, total_queries, DIM=head_dim, BLOCK_M=block_m, num_warps=8,
    )  # fmt: skip

    q_desc, d_out_desc, d_q_desc = _descriptors(key_config, "BLOCK_M", q, d_out, d_q_sum)
    launch(
        backward_kernels.attention_key_gradient_kernel, sequences * heads * key_tiles,
        q, k, v, key_bias, d_out, q_desc, d_out_desc, stats, d_q_sum, d_q_desc, d_k, d_v, cu_queries, cu_keys,
        q.stride(0), k.stride(0), stats_stride, key_tiles, heads, **_constants(head_dim, key_config),
    )  # fmt: skip

    if query_config:
        k_desc, v_desc = _descriptors(query_config, "BLOCK_N", k, v)
        launch(
            backward_kernels.attention_query_gradient_kernel, query_programs,
            q, k, v, key_bias, d_out, k_desc, v_desc, stats, d_q, partial_d_bias, cu_queries, cu_keys,
            q.stride(0), k.stride(0), stats_stride, query_tiles, heads, **_constants(head_dim, query_config),
        )  # fmt: skip
    elif d_q_sum is not None:
        launch(
            backward_kernels.attention_finish_kernel, query_programs,
            d_q_sum, d_q, partial_d_bias, cu_queries, q.stride(0), query_tiles, heads,
            **_constants(head_dim, {"BLOCK_M": block_m, "num_warps": 8}),
        )  # fmt: skip
    return d_packed, d_queries, partial_d_bias


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    packed, queries, cu_keys, cu_queries, max_keys, max_queries, qkv_bias, key_weights, configs = inputs
    ctx.save_for_backward(*output, packed, queries, cu_keys, cu_queries, key_weights)
    ctx.settings = max_keys, max_queries, configs
    ctx.bias_main_grad = main_grad_of(qkv_bias)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # or autograd fills a tensor of zeros for the log-sum-exp


def _backward(ctx: Any, d_out: Tensor, _d_lse: None) -> tuple:
    d_packed, d_queries, partial_d_bias = attention_backward(d_out, *ctx.saved_tensors, *ctx.settings)
    d_bias = bias_gradient(partial_d_bias, ctx.bias_main_grad) if ctx.needs_input_grad[6] else None
    return d_packed, d_queries if ctx.needs_input_grad[1] else None, None, None, None, None, d_bias, None, None


attention.register_autograd(_backward, setup_context=_save)
