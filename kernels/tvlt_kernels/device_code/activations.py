"""The MLP's activations, each with its slope. A kernel that does not use the slope does not compute it.

An epilogue's instructions are not hidden behind its product, so in bf16, whose own rounding is far coarser, all the
GELUs come from the hardware's tanh: one special-function instruction, and about ten others.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .addressing import INTERPRETED


@triton.jit
def _erf_gelu(x: tensor) -> tuple:
    """From one exponential (Abramowitz and Stegun 7.1.26, within 1.5e-7)."""
    size = tl.abs(x)
    bell = tl.exp2(-0.7213475204 * x * x)
    divisor = 1.0 + 0.2316418883 * size
    t = tl.rsqrt(divisor * divisor)  # two instructions; a division takes seven
    tail = bell * t * (0.127414796 + t * (-0.142248368 + t * (0.7107068705 + t * (-0.7265760135 + t * 0.5307027145))))
    return tl.maximum(x, 0.0) - size * tail, tl.where(x < 0, tail, 1.0 - tail) + 0.3989422804 * x * bell


@triton.jit
def _tanh_gated(x: tensor, ratio: tensor, twice_slope: tensor, FAST: constexpr) -> tuple:
    """x (1 + tanh u) / 2 and its slope, given u / x and 2 du/dx."""
    u = x * ratio
    if FAST and not INTERPRETED:
        gate = 0.5 + 0.5 * tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [u], tl.float32, True, 1)
    else:
        gate = tl.sigmoid(2.0 * u)
    out = x * gate
    return out, gate + (out - out * gate) * twice_slope


@triton.jit
def activate(x: tensor, ACTIVATION: constexpr, STORED_AS: constexpr) -> tuple:
    """The activation of a float32 tile, and its slope, as exact as the dtype that they are stored in needs."""
    FAST: constexpr = tl.bfloat16 == STORED_AS
    square = tl.minimum(x * x, 49.0)  # beyond which the gate is 0 or 1
    if ACTIVATION == "relu":
        out = tl.where(x < 0, 0.0, x)
        slope = tl.where(x > 0, 1.0, 0.0)
    elif ACTIVATION == "quick_gelu":
        out, slope = _tanh_gated(x, 0.851, 1.702, FAST)
    elif ACTIVATION == "gelu_tanh":
        out, slope = _tanh_gated(x, 0.7978845608 + 0.0356774081 * square, 1.5957691216 + 0.2140644488 * square, FAST)
    elif FAST:  # fitted to the erf GELU: within 3.4e-5 of it, and 1e-4 of its slope
        ratio = 0.797474 + square * (0.0369861 - 0.000344299 * square)
        out, slope = _tanh_gated(x, ratio, 1.594948 + square * (0.2219166 - 0.00344299 * square), FAST)
    else:
        out, slope = _erf_gelu(x)
    return out, slope
