"""One call of an accelerated block: on our ops if they give the same result sooner, and else on its own code."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import forward_ad

from ..models.int8 import can_run, has_fast_bf16
from ..models.layers import has_global_hooks
from . import attention, gain, int8, masks
from .block import Attend, run_block
from .layouts import LAYOUTS, is_batch_first
from .plans import Status, note_call, plan_for_call, status_of, warn_not_int8
from .probe import Plan, Signature
from .second_order import twice_differentiable

# transformers hands a model's keywords on to its blocks. These mean nothing to a block.
IGNORED_KEYWORDS = (
    "num_items_in_batch",
    "output_hidden_states",
    "return_dict",
    "use_cache",
    "interpolate_pos_encoding",
)


def call(block: nn.Module, own_forward: Callable, arguments: tuple, keywords: dict[str, Any]) -> Any:
    status = status_of(block)
    if status is None or _is_transformed():
        return own_forward(block, *arguments, **keywords)
    if not _int8_may_run(block, status):
        return _call(block, status, own_forward, arguments, keywords, in_int8=False)
    if can_run(torch.device("cpu")):
        return _call(block, status, own_forward, arguments, keywords, in_int8=True)
    with torch.autocast("cpu", torch.bfloat16) if has_fast_bf16() else contextlib.nullcontext():
        return _call(block, status, own_forward, arguments, keywords, in_int8=False)


def _int8_may_run(block: nn.Module, status: Status) -> bool:
    """If it was asked for and may not, say why, once. Compiled code keeps to floats."""
    if not status.wants_int8 or torch.compiler.is_compiling():
        return False
    obstacle = int8.obstacle(block, LAYOUTS[status.layout_name])
    if obstacle is not None:
        warn_not_int8(type(block).__name__, obstacle)
    return obstacle is None


def _call(
    block: nn.Module, status: Status, own_forward: Callable, arguments: tuple, keywords: dict[str, Any], in_int8: bool
) -> Any:
    result = _on_our_ops(block, status, arguments, keywords, in_int8)
    obstacle = result if isinstance(result, str) else None
    note_call(block, status, obstacle)
    return result if obstacle is None else own_forward(block, *arguments, **keywords)


def _is_transformed() -> bool:
    """Whether a trace, an export, torch.func or forward mode is active. Each needs PyTorch's own ops."""
    return (
        torch.jit.is_tracing()
        or torch.compiler.is_exporting()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def _on_our_ops(
    block: nn.Module, status: Status, arguments: tuple, keywords: dict[str, Any], in_int8: bool
) -> Tensor | tuple | str:
    """Run the block on our ops, or else return the reason why not."""
    layout = LAYOUTS[status.layout_name]
    signature = status.plan.signature
    given = dict(zip(signature.parameters, arguments, strict=False)) | keywords
    x: Any = given.get(signature.parameters[0])
    mask: Any = given.get(signature.mask or "")
    if type(x) not in (Tensor, nn.Parameter) or x.is_nested or x.is_meta or x.ndim != 3 or x.numel() == 0:
        return "its input is not a plain tensor of [batch, length, width]"
    if masks.is_captured(x) and status.obstacle is not None:  # the warm-up ran none of our ops, and no trial can now
        return status.obstacle
    batch, length = x.shape[:2] if is_batch_first(block, layout) else (x.shape[1], x.shape[0])
    tokens = gain.Tokens(x, batch, length, mask is not None)
    always = status.always or in_int8
    # By its first plan and before the fingerprint, so that a model that gains nothing loses next to nothing.
    obstacle = None if always else gain.no_gain(status.plan, tokens)
    if obstacle is not None:
        return obstacle

    plan = plan_for_call(block, status)
    if isinstance(plan, str):
        return plan
    if plan.signature.parameters != signature.parameters or len(arguments) > len(signature.parameters):
        return "its arguments are not those that it names"
    obstacle = None if always else gain.no_gain(plan, tokens)
    obstacle = obstacle or _argument_obstacle(plan.signature, given) or _mode_obstacle(block, plan)
    if obstacle is not None:
        return obstacle

    kind = masks.kind_of(mask, plan.key_masks, batch, length)
    if mask is not None and (kind is None or mask.device != x.device):
        return "its mask is not a key mask"
    attend = _choose_attention(plan, tokens, mask, kind)
    if isinstance(attend, str):
        return attend
    compute = functools.partial(run_block, block, layout, plan.activation, plan.head_dim)
    if in_int8:
        status.quantized = int8.up_to_date(status.quantized, block, layout, plan)
        out = int8.run_block(status.quantized.block, block, layout, x, attend)
    elif plan.materialises and torch.is_grad_enabled() and not torch.compiler.is_compiling():
        out = twice_differentiable(block, x, lambda x: compute(x, attend), lambda x: compute(x, _dense(mask, kind)))
    else:
        out = compute(x, attend)
    return out if plan.nones is None else (out,) + (None,) * plan.nones


def _argument_obstacle(signature: Signature, given: dict[str, Any]) -> str | None:
    for name, value in given.items():
        if name in (signature.parameters[0], signature.mask):
            continue
        is_extra = signature.takes_any_keyword and name not in signature.parameters
        is_unset = value is None or value is False
        if not ((is_unset and (is_extra or name in signature.optional)) or (is_extra and name in IGNORED_KEYWORDS)):
            return f"{name} is given"
    return None


def _mode_obstacle(block: nn.Module, plan: Plan) -> str | None:
    if not plan.trains and any(module.training for module in block.modules()):
        return "in training it has dropout inside its attention or its MLP"
    if has_global_hooks():
        return "there is a hook on every module"
    if F.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention:
        return "PyTorch's SDPA has been replaced"
    if not (plan.materialises or torch.compiler.is_compiling() or _may_fuse_attention()):
        return "SDPA is held to its math back end"  # which is how one asks it for second derivatives
    return None


def _may_fuse_attention() -> bool:
    cuda = torch.backends.cuda
    return cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled()


def _choose_attention(plan: Plan, tokens: gain.Tokens, mask: Any, kind: masks.MaskKind | None) -> Attend | str:
    keys = None
    if kind is not None and masks.is_readable(mask):
        only_hides_keys, keys = masks.read(mask, kind)
        if not only_hides_keys:
            return "its mask does more than hide keys, or hides all of a row's keys"
        if keys is None and masks.waits(mask):
            gain.routes(plan, tokens)  # if this warms up a CUDA graph, that cannot tell that the mask hides nothing
    elif kind is not None:
        if kind not in plan.any_masks:
            return "its mask would have to be read back from the device"
        if kind.meaning == masks.ADDS or kind.shape == masks.PAIRS:  # it may hold anything
            return _dense(mask, kind)
        keys = attention.pack_keys(masks.for_sdpa(mask, kind)[:, 0, 0])
    if gain.prefers_sdpa(plan, gain.Tokens(tokens.x, tokens.batch, tokens.length, keys is not None)):
        return attention.dense if keys is None else _dense(mask, kind)
    return attention.packed if keys is None else functools.partial(attention.packed, keys=keys)


def _dense(mask: Any, kind: masks.MaskKind | None) -> Attend:
    return functools.partial(attention.dense, mask=None if kind is None else masks.for_sdpa(mask, kind))
