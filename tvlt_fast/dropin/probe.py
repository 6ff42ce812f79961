"""Names do not prove what a block computes, so a copy of it is run beside ours, on random weights, in float64."""

import copy
import dataclasses
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from . import masks
from .layouts import Layout, find, head_count, run_block

LENGTH = 300  # longer than the windows of local attention
TOLERANCE = 1e-5  # some blocks take their softmax in float32


class Unknown(Exception):
    """Why a block keeps its own code."""


@dataclasses.dataclass(frozen=True)
class Behaviour:
    """What the probe found the block to do exactly as `run_block` does."""

    layout: Layout
    defaults: dict[str, Any]  # by parameter of its forward, in order
    returns_tuple: bool
    mask_name: str | None
    mask_kinds: tuple[str, ...]
    trains: bool  # false if training adds something, such as dropout on the attention weights


def probe(block: nn.Module, layout: Layout) -> Behaviour:
    _check_parts(block, layout)
    named = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [each for each in inspect.signature(block.forward).parameters.values() if each.kind == named]
    defaults = {each.name: None if each.default is each.empty else each.default for each in parameters}
    required = dict.fromkeys(each.name for each in parameters[1:] if each.default is each.empty)
    mask_name = next((name for name in list(defaults)[1:2] if name != "head_mask"), None)

    with torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        twin = _random_twin(block)
        width = len(find(twin, layout.norms[0]).weight)

        def compare(x: Tensor, mask: Tensor | None = None, kind: str = "") -> bool:
            """Raises Unknown on any difference in the output or the gradient. Says whether it returns a tuple."""
            x, direction, results = x.double().requires_grad_(), torch.randn(x.shape), []
            given = required if mask is None else required | {str(mask_name): mask}
            try:
                for run in (
                    lambda: type(twin).forward(twin, x, **given),
                    lambda: run_block(twin, layout, x, None if mask is None else masks.read_mask(mask, kind)),
                ):
                    torch.default_generator.manual_seed(1)
                    (out,) = result if isinstance(result := run(), tuple) else (result,)
                    results.append((result, torch.stack([out, *torch.autograd.grad((out * direction).sum(), x)])))
            except Exception as error:  # someone else's code can fail in any way
                raise Unknown(f"it cannot be run alone on a CPU ({type(error).__name__}: {error})") from error
            (theirs, expected), (_, got) = results
            if not (got - expected).abs().max() <= TOLERANCE * expected.abs().max():
                raise Unknown("it computes something other than a plain pre-norm block with an erf GELU")
            return isinstance(theirs, tuple)

        def agrees(mask: Tensor | None = None, kind: str = "") -> bool:
            try:
                compare(torch.randn(3, 5, width), mask, kind)
            except Unknown:
                return False
            return True

        returns_tuple = compare(torch.randn(1, LENGTH, width))
        kept = torch.tensor([[1, 0, 1, 1, 0], [0, 1, 1, 1, 1], [1, 1, 1, 1, 1]]).bool()
        kinds = (masks.FLAGS, masks.BOOLEAN, masks.ADDITIVE) if mask_name else ()
        mask_kinds = tuple(kind for kind in kinds if agrees(masks.as_kind(kept, kind, torch.float64), kind))
        twin.train()
        return Behaviour(layout, defaults, returns_tuple, mask_name, mask_kinds, agrees())


def _check_parts(block: nn.Module, layout: Layout) -> None:
    for path in layout.linears:
        if type(find(block, path)) is not nn.Linear:
            raise Unknown(f"{path} is a {type(find(block, path)).__name__}, not a plain Linear")
    for path in layout.norms:
        if not isinstance(find(block, path), nn.LayerNorm) or find(block, path).weight is None:
            raise Unknown(f"{path} is not a LayerNorm with weights")
    known = *layout.linears, *layout.norms, *layout.qkv_biases, *layout.attention_tail, *layout.mlp_tail
    for name, _ in (*block.named_parameters(), *block.named_buffers()):
        if not any(f"{name}.".startswith(f"{path}.") for path in known):
            raise Unknown(f"{name} has no place in a plain block")
    if head_count(block, layout) is None:
        raise Unknown(f"it has none of {', '.join(layout.heads)}")


def _random_twin(block: nn.Module) -> nn.Module:
    # The memo stands in for the weights, which are not copied, and for the hooks, which must not fire.
    memo: dict[int, Any] = {}
    for parameter in block.parameters():
        scale = parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 1
        memo[id(parameter)] = nn.Parameter(scale * torch.randn(parameter.shape).double(), requires_grad=False)
    for module in block.modules():
        memo |= {id(hooks): type(hooks)() for name, hooks in vars(module).items() if name.endswith("_hooks")}
    return copy.deepcopy(block, memo).eval()
