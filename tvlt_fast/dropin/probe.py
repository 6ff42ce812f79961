"""Names do not prove what a block computes, so a clone of it is run beside ours."""

import dataclasses
import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from tvlt_kernels import ACTIVATIONS

from . import attention, masks
from .block import is_plain_linear, run_block
from .clone import isolated, random_clone
from .fingerprint import called_sizes, fingerprint, is_watched, parts, settings, tensors
from .layouts import LAYOUTS, Layout, find, head_count, is_batch_first, missing_parts

LENGTH = 300  # longer than most windows of local attention
MAX_WINDOW = 4096
TOLERANCE = 1e-5  # some blocks take their softmax in float32
KEPT = [[1, 0, 1, 1, 0], [0, 1, 1, 1, 1], [1, 1, 1, 1, 1]]
DIFFERS = f"it computes something other than a plain pre-norm block, with one of {', '.join(ACTIVATIONS)}"


class Declined(Exception):
    """Why a block keeps its own code."""


@dataclasses.dataclass(frozen=True)
class Signature:
    """How a block's `forward` is called."""

    parameters: tuple[str, ...]  # the tokens first
    optional: tuple[str, ...]  # those that the probe left at None or False
    required: tuple[str, ...]  # of those, the ones that have no default
    mask: str | None
    takes_any_keyword: bool


@dataclasses.dataclass(frozen=True)
class Plan:
    """What the probe found a block to do exactly as `run_block` does."""

    signature: Signature
    width: int
    heads: int
    head_dim: int
    hidden: int
    activation: str
    fuses_mlp: bool
    nones: int | None  # it returns a tuple, of the tokens and this many Nones; or if None, the tokens alone
    key_masks: tuple[masks.MaskKind, ...]  # the kinds of mask that it reads as we do, where they only hide keys
    any_masks: tuple[masks.MaskKind, ...]  # those that it reads as we do, whatever they hold
    trains: bool  # false if training adds something, such as dropout on the attention weights
    materialises: bool  # it holds the whole attention matrix, and so can be differentiated twice


def probe(block: nn.Module, layout_name: str) -> Plan:
    """Find what a block computes, or raise Declined. The block, its hooks and the generators are not touched."""
    layout = LAYOUTS[layout_name]
    _check_parts(block, layout)
    with isolated(), sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        torch.default_generator.manual_seed(0)
        try:
            clone = random_clone(block, layout).eval()
            before = fingerprint(clone, layout_name)
            plan = _Comparison(clone, layout).plan()
        except Declined:
            raise
        except Exception as error:  # someone else's code can fail in any way
            raise Declined(f"it cannot be run alone on a CPU ({type(error).__name__}: {error})") from error
    if fingerprint(clone, layout_name) != before:
        raise Declined("its forward stores something on the block")
    return plan


def _check_parts(block: nn.Module, layout: Layout) -> None:
    missing = missing_parts(block, layout)
    if missing:
        raise Declined(f"it has no {', '.join(missing)}")
    if head_count(block, layout) is None:
        raise Declined(f"it has none of {', '.join(layout.heads)}")
    for path in layout.norms:
        norm = find(block, path)
        if not isinstance(norm, nn.LayerNorm) or norm.weight is None:
            raise Declined(f"{path} is a {type(norm).__name__}, not a LayerNorm with weights")
    known = {layout.qkv_weight, *layout.qkv_biases, *layout.scales}
    known |= {f"{path}.{name}" for path in (*layout.linears, *layout.norms) for name in ("weight", "bias")}
    for path, module, is_ours_to_call in parts(block, layout):
        if is_ours_to_call:
            if not all(isinstance(size, int) and size > 0 for size in called_sizes(module)):
                raise Declined(f"{path} is a {type(module).__name__}, which has no in_features and out_features")
            continue
        if path and is_watched(module):
            raise Declined(f"{path} has a hook, or a forward of its own")
        for name, value in (tensors(module) | settings(module)).items():
            place = f"{path}.{name}".lstrip(".")
            if isinstance(value, Tensor) and place not in known:
                raise Declined(f"{place} has no place in a plain block")


def _signature(block: nn.Module, layout: Layout) -> Signature:
    parameters = inspect.signature(block.forward).parameters.values()
    named = [parameter for parameter in parameters if parameter.kind == parameter.POSITIONAL_OR_KEYWORD]
    if not named:
        raise Declined("its forward does not name its arguments")
    required = [parameter.name for parameter in named[1:] if parameter.default is parameter.empty]
    unset = [parameter.name for parameter in named[1:] if parameter.default is None or parameter.default is False]
    second = named[1].name if len(named) > 1 and named[1].name != "head_mask" else None
    return Signature(
        parameters=tuple(parameter.name for parameter in named),
        optional=(*required, *unset),
        required=tuple(required),
        mask=layout.mask or second,
        takes_any_keyword=any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters),
    )


class _Comparison:
    def __init__(self, clone: nn.Module, layout: Layout) -> None:
        self.clone = clone
        self.layout = layout
        self.signature = _signature(clone, layout)
        self.up, self.down = (find(clone, path) for path in layout.mlp)
        self.heads = head_count(clone, layout) or 1
        self.head_dim = find(clone, layout.projection).in_features // self.heads
        if self.up.bias is not None:
            self.up.bias[:2] = torch.tensor([20, -20])  # shows up an activation that clips

    def plan(self) -> Plan:
        x = self._tokens(*torch.tensor(KEPT).shape)
        out, nones = self._theirs(x)
        activation = next((name for name in ACTIVATIONS if self._agrees(name, x)), None)
        if activation is None or not self._agrees(activation, self._tokens(1, _long_enough(self.clone))):
            raise Declined(DIFFERS)
        kinds = masks.KINDS if self.signature.mask else ()
        key_masks = [kind for kind in kinds if self._takes(activation, x, masks.spell(_kept(), kind), kind)]
        any_masks = [kind for kind in key_masks if self._takes(activation, x, _any_mask(kind), kind)]
        self.clone.train()
        return Plan(
            signature=self.signature,
            width=x.shape[2],
            heads=self.heads,
            head_dim=self.head_dim,
            hidden=self.up.out_features,
            activation=activation,
            fuses_mlp=is_plain_linear(self.up) and is_plain_linear(self.down),
            nones=nones,
            key_masks=tuple(key_masks),
            any_masks=tuple(any_masks),
            trains=self._agrees(activation, x),
            materialises=_differentiates_twice(out, x),
        )

    def _tokens(self, batch: int, length: int) -> Tensor:
        sizes = (batch, length) if is_batch_first(self.clone, self.layout) else (length, batch)
        return torch.randn(*sizes, self.up.in_features, dtype=torch.float64, requires_grad=True)

    def _theirs(self, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, int | None]:
        given: dict[Any, Any] = dict.fromkeys(self.signature.required)
        if mask is not None:
            given[self.signature.mask] = mask
        result = self.clone.forward(x.clone(), **given)
        out, *others = result if type(result) is tuple else (result,)
        if not isinstance(out, Tensor) or any(other is not None for other in others):
            raise Declined("it returns more than its tokens")
        return out, len(others) if type(result) is tuple else None

    def _agrees(self, activation: str, x: Tensor, mask: Tensor | None = None, sdpa_mask: Tensor | None = None) -> bool:
        """Whether the outputs and the input's gradients agree, from the same random numbers."""
        attend = functools.partial(attention.dense, mask=sdpa_mask)
        torch.default_generator.manual_seed(1)
        theirs, _ = self._theirs(x, mask)
        torch.default_generator.manual_seed(1)
        ours = run_block(self.clone, self.layout, activation, self.head_dim, x, attend)
        if not _is_close(ours, theirs):
            return False
        direction = torch.randn_like(x)
        our_gradient, their_gradient = (torch.autograd.grad(out, x, direction)[0] for out in (ours, theirs))
        return _is_close(our_gradient, their_gradient)

    def _takes(self, activation: str, x: Tensor, mask: Tensor, kind: masks.MaskKind) -> bool:
        try:
            return self._agrees(activation, x, mask, masks.for_sdpa(mask, kind))
        except Exception:  # most blocks refuse most kinds, each in its own way
            return False


def _long_enough(block: nn.Module) -> int:
    """Choose a length past any window of local attention, which differs from ours only there."""
    holders = [*block.modules(), *(module.config for module in block.modules() if hasattr(module, "config"))]
    values = [
        value for holder in holders for name, value in getattr(holder, "__dict__", {}).items() if "window" in name
    ]
    window = max((value for value in values if isinstance(value, int)), default=0)
    if window > MAX_WINDOW:
        raise Declined(f"it may attend only within a window of {window} tokens")
    return max(LENGTH, 2 * window)


def _kept() -> Tensor:
    return torch.tensor(KEPT).bool()


def _any_mask(kind: masks.MaskKind) -> Tensor:
    """Make a mask that does whatever else its shape and dtype allow."""
    mask = masks.spell(_kept(), kind)
    if kind.meaning == masks.ADDS:
        return mask + torch.randn_like(mask)
    if kind.shape == masks.PAIRS:
        return mask.tril() | torch.eye(mask.shape[-1], dtype=torch.bool)
    return mask if kind.dtype == torch.bool else mask * torch.tensor([1, 2, -1, 3, 1])


def _is_close(got: Tensor, expected: Tensor) -> bool:
    return got.shape == expected.shape and bool((got - expected).abs().max() <= TOLERANCE * expected.abs().max())


def _differentiates_twice(out: Tensor, x: Tensor) -> bool:
    try:
        (gradient,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
        torch.autograd.grad(gradient.square().sum(), x)
    except RuntimeError:  # no fused attention has a second derivative
        return False
    return True
