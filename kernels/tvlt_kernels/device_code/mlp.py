"""Launches the MLP, forward and backward. `pre` and `post` are the activation's input and output."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend.op import Config
from ..main_grad import bias_gradient, main_grad_of, weight_gradient
from . import mlp_kernels as kernels
from .launch import contiguous, count_tiles, descriptor, divide_up, launch, read_configs
from .registration import RegisteredOp


@functools.cache
def _processors(device: torch.device) -> int:
    """The interpreter gets a few, so that a persistent program has several tiles there too."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2


def _launch_gemm(
    kernel: Any, config: Config, activation: str, left: Tensor, weight: Tensor, weight_block: tuple[int, int],
    others: tuple[Tensor | None, ...], tiled: tuple[Tensor | None, ...], hidden: int,
) -> None:  # fmt: skip
    """`others` are the kernel's tensors after the two operands, and `tiled` those of them that are [tokens, hidden]."""
    tokens, width = left.shape
    part = config["BLOCK_M"], config["BLOCK_N"] // config["PARTS"]
    blocks = [(left, (config["BLOCK_M"], config["BLOCK_K"])), (weight, weight_block)]
    blocks += [(matrix, part) for matrix in tiled]  # type: ignore[misc]
    descriptors = [
        descriptor(matrix, *block) if config["TMA"] and matrix is not None else None for matrix, block in blocks
    ]
    programs = count_tiles(tokens, hidden, config)
    if config["PER_SM"]:
        programs = min(programs, config["PER_SM"] * _processors(left.device))
    constants = {name: value for name, value in config.items() if name not in ("TMA", "PER_SM")}
    launch(
        kernel, programs, left, weight, *others, *descriptors, tokens,
        WIDTH=width, HIDDEN=hidden, ACTIVATION=activation, PERSISTENT=config["PER_SM"] > 0, **constants,
    )  # fmt: skip


def _launch_epilogue(kernel: Any, config: Config, activation: str, *tensors: Tensor) -> None:
    tokens, hidden = tensors[0].shape
    launch(
        kernel, count_tiles(tokens, hidden, config), *tensors, tokens, WIDTH=hidden, ACTIVATION=activation,
        BLOCK_M=config["BLOCK_M"], BLOCK_N=config["BLOCK_N"], num_warps=config["num_warps"],
    )  # fmt: skip


@RegisteredOp
def mlp(
    x: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    activation: str,
    for_training: bool,
    configs: str,
) -> tuple[Tensor, Tensor]:
    """The output, and `pre` if `for_training`."""
    hidden = up_weight.shape[0]
    post = x.new_empty((x.shape[0], hidden))
    config = read_configs(configs)["forward"]
    if config["BLOCK_K"]:
        pre = torch.empty_like(post) if for_training else None
        _launch_gemm(
            kernels.mlp_forward_kernel, config, activation, contiguous(x), contiguous(up_weight),
            (config["BLOCK_N"], config["BLOCK_K"]), (contiguous(up_bias), pre, post), (pre, post), hidden,
        )  # fmt: skip
    else:
        pre = F.linear(x, up_weight, up_bias.to(x.dtype))
        _launch_epilogue(kernels.activation_forward_kernel, config, activation, pre, post)
    return post @ down_weight.T, pre if pre is not None and for_training else x.new_empty(0)


@RegisteredOp
def mlp_backward(
    d_out: Tensor, down_weight: Tensor, pre: Tensor, activation: str, configs: str
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient of `pre`, `post` itself, and rows that add up to the bias's gradient."""
    tokens, hidden = pre.shape
    post = torch.empty_like(pre)
    config = read_configs(configs)["backward"]
    partial_d_bias = pre.new_empty((divide_up(tokens, config["BLOCK_M"]), hidden), dtype=torch.float32)
    if config["BLOCK_K"]:
        d_pre = torch.empty_like(pre)
        _launch_gemm(
            kernels.mlp_backward_kernel, config, activation, contiguous(d_out), contiguous(down_weight),
            (config["BLOCK_K"], config["BLOCK_N"]), (pre, d_pre, post, partial_d_bias), (pre, d_pre, post), hidden,
        )  # fmt: skip
    else:
        d_pre = d_out @ down_weight
        _launch_epilogue(
            kernels.activation_backward_kernel, config, activation, d_pre, pre, d_pre, post, partial_d_bias
        )
    return d_pre, post, partial_d_bias


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    x, up_weight, up_bias, down_weight, activation, for_training, configs = inputs
    if not for_training:
        raise RuntimeError("mlp: gradients need for_training=True")
    ctx.save_for_backward(x, up_weight, down_weight, output[1])
    ctx.settings = activation, configs
    ctx.main_grads = [main_grad_of(tensor) for tensor in (up_weight, up_bias, down_weight)]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # zeros for `pre` would be the largest tensor in the layer


def _backward(ctx: Any, d_out: Tensor, _d_pre: None) -> tuple:
    x, up_weight, down_weight, pre = ctx.saved_tensors
    up_main_grad, bias_main_grad, down_main_grad = ctx.main_grads
    needs_x, needs_up, needs_bias, needs_down = ctx.needs_input_grad[:4]
    d_pre, post, partial_d_bias = mlp_backward(d_out, down_weight, pre, *ctx.settings)
    d_down = weight_gradient(d_out, post, down_main_grad) if needs_down else None
    del post  # before the other gradients take their memory
    d_up = weight_gradient(d_pre, x, up_main_grad) if needs_up else None
    d_bias = bias_gradient(partial_d_bias, bias_main_grad) if needs_bias else None
    d_x = d_pre @ up_weight if needs_x else None
    return d_x, d_up, d_bias, d_down, None, None, None


mlp.register_autograd(_backward, setup_context=_save)
