import math

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from tests.kernels.support import (
    DEVICE,
    HAS_GPU,
    architecture,
    assert_kernel_is_accurate,
    every_dot_dtype,
    needs_gpu,
    seeds,
    token_counts,
)
from tvlt_kernels import attention, cumulative_lengths, qkv_attention, recorded_choices, subset_attention, use_backend
from tvlt_kernels.backend.measure import draw_output_gradients, forward_and_backward
from tvlt_kernels.backend.op import Draw
from tvlt_kernels.ops import packing
from tvlt_kernels.ops.attention import OP

both_backwards = pytest.mark.parametrize("backend", ["triton", "triton-two-pass"])


def self_attention_arguments(qkv, lengths, qkv_bias=None, key_weights=None):
    bounds = cumulative_lengths(lengths, DEVICE)
    return qkv, None, bounds, bounds, max(lengths), max(lengths), qkv_bias, key_weights


@both_backwards
@every_dot_dtype
@given(st.lists(token_counts, min_size=1, max_size=3), st.sampled_from([32, 64]), st.booleans(), seeds)
@example([0, 1, 127, 0, 129], 64, True, 0)
@example([128, 65, 0], 32, False, 0)
@example([40], 16, False, 0)
def test_kernel_matches_reference(backend, dtype, lengths, dim, scatter, seed):
    draw = Draw(DEVICE, dtype, seed)
    qkv = draw.leaf(sum(lengths), 3, 2, dim)
    arguments = self_attention_arguments(qkv, lengths, draw.leaf(6 * dim, dtype=torch.float32))
    assert_kernel_is_accurate(OP, (dim,), arguments, scatter=scatter, backend=backend)


@both_backwards
@every_dot_dtype
@given(st.lists(st.tuples(token_counts, token_counts), min_size=1, max_size=3), st.booleans(), seeds)
@example([(1, 150), (0, 17), (5, 0), (129, 33)], False, 0)
def test_kernel_matches_reference_on_a_subset_of_queries(backend, dtype, counts, scatter, seed):
    (queries, keys), draw = zip(*counts, strict=True), Draw(DEVICE, dtype, seed)
    tensors = draw.leaf(sum(keys), 2, 4, 32), draw.leaf(sum(queries), 4, 32)
    bounds = cumulative_lengths(keys, DEVICE), cumulative_lengths(queries, DEVICE)
    arguments = *tensors, *bounds, max(keys), max(queries), None, None
    assert_kernel_is_accurate(OP, (32,), arguments, scatter=scatter, backend=backend)


@both_backwards
@every_dot_dtype
@pytest.mark.parametrize("packing", ["ragged", "subset"])
def test_kernel_matches_reference_with_key_weights(backend, dtype, packing):
    draw = Draw(DEVICE, dtype)
    lengths = [133, 0, 1, 20]
    weights = draw.normal(sum(lengths), scale=2, dtype=torch.float32).exp()
    bounds = cumulative_lengths(lengths, DEVICE)
    if packing == "ragged":
        qkv_bias = draw.leaf(3 * 32, dtype=torch.float32)
        arguments = self_attention_arguments(draw.leaf(sum(lengths), 3, 1, 32), lengths, qkv_bias, weights)
    else:
        tensors = draw.leaf(sum(lengths), 2, 1, 32), draw.leaf(25, 1, 32)
        arguments = *tensors, bounds, cumulative_lengths([18, 2, 0, 5], DEVICE), 133, 18, None, weights
    assert_kernel_is_accurate(OP, (32,), arguments, scatter=True, backend=backend)


@given(st.lists(st.lists(st.integers(1, 4), max_size=6), min_size=1, max_size=4))
def test_a_weighted_key_counts_as_so_many_copies(sequences):
    counts = torch.tensor([count for sequence in sequences for count in sequence], dtype=torch.int64)
    qkv = Draw("cpu", torch.float64).normal(len(counts), 3, 2, 8)
    weighted = attention(qkv, cumulative_lengths(list(map(len, sequences)), "cpu"), 6, key_weights=counts.float())
    copied = attention(qkv.repeat_interleave(counts, 0), cumulative_lengths(list(map(sum, sequences)), "cpu"), 24)
    torch.testing.assert_close(weighted.repeat_interleave(counts, 0), copied)


@every_dot_dtype
@both_backwards
@pytest.mark.parametrize("card", [86, 90])
@pytest.mark.parametrize("logits", ["sharp", "far below zero"])
def test_kernel_on_extreme_logits(dtype, logits, card, backend):
    if HAS_GPU and card == 90 != architecture(DEVICE):
        pytest.skip("needs Hopper's TMA")
    qkv = Draw(DEVICE, dtype).normal(200, 3, 2, 64)
    if logits == "sharp":
        qkv[:, :2] *= 6
    else:  # the padding of a key tile then scores far above every real key
        qkv[:, 0] += 5
        qkv[:, 1] -= 5
    arguments = self_attention_arguments(qkv.requires_grad_(), [130, 70])
    configs = OP.backend(backend).default_configs((64,), card)
    assert_kernel_is_accurate(OP, (64,), arguments, backend=backend, configs=configs)


@every_dot_dtype
@pytest.mark.parametrize("key", [5, 101], ids=["in a whole tile", "in the tail"])
@pytest.mark.parametrize(("gap", "value"), [(60, 1), (100, 1e4), (119, 1), (125, 1), (129, 1), (2000, 1)])
def test_a_key_far_above_the_sampled_ones(dtype, key, gap, value):
    """From well inside the range in which no running maximum is needed, over its edge, to far outside."""
    qkv = Draw(DEVICE, dtype).normal(102, 3, 1, 64)
    qkv[:, :2, :, 0] = 0
    qkv[::3, 0, :, 0] = 16  # only some rows, beside ordinary ones in the same tile
    qkv[key, 1, :, 0] = gap * math.log(2) / 2
    qkv[key, 2] *= value
    with use_backend("kernel"):
        out = attention(qkv, cumulative_lengths([102], DEVICE), 102)
    torch.testing.assert_close(out[::3], qkv[key, 2].expand_as(out[::3]), atol=1e-6, rtol=1e-6)
    if value == 1 and dtype != torch.float32:  # whose log-sum-exp is too coarse at such sizes
        assert_kernel_is_accurate(OP, (64,), self_attention_arguments(qkv.requires_grad_(), [102]))


@pytest.mark.parametrize("card", [86, 90])
def test_overflows_that_cancel_to_nan_are_caught(card):
    """Two keys weigh 2^110 each, so the row's sum is safe, while their values overflow to +inf and -inf."""
    if HAS_GPU and card == 90 != architecture(DEVICE):
        pytest.skip("needs Hopper's TMA")
    qkv = torch.zeros(300, 3, 1, 64, dtype=torch.bfloat16, device=DEVICE)
    qkv[:, 0, 0, 0] = 16
    qkv[[1, 299], 1, 0, 0] = 110 * math.log(2) / 2
    qkv[1, 2] = 2.0**20
    qkv[299, 2] = -(2.0**20)
    kernel = OP.backends[0].configured(OP.backends[0].default_configs((64,), card))
    assert kernel(*self_attention_arguments(qkv, [300])).abs().max() < 1


@both_backwards
def test_nan_stays_within_its_sequence(backend):
    qkv = Draw(DEVICE, torch.bfloat16).normal(150, 3, 1, 64)
    qkv[70:75] = torch.nan
    with use_backend(backend):
        out = attention(qkv.requires_grad_(), cumulative_lengths([70, 5, 75], DEVICE), 75)
    for result in (out, *torch.autograd.grad(out, qkv, out.detach())):
        assert result.flatten(1).isnan().any(1).nonzero().flatten().tolist() == [70, 71, 72, 73, 74]


def test_an_input_that_tma_cannot_address_gives_the_same_result():
    if HAS_GPU and architecture(DEVICE) != 90:
        pytest.skip("needs Hopper's TMA")
    qkv = Draw(DEVICE, torch.bfloat16).normal(1 + 70 * 3 * 64)[1:].view(70, 3, 1, 64).requires_grad_()
    configs = OP.backends[0].default_configs((64,), 90)
    assert_kernel_is_accurate(OP, (64,), self_attention_arguments(qkv, [70]), configs=configs)


def test_deterministic_mode_takes_the_two_pass_backward():
    qkv = Draw(DEVICE, torch.float16).leaf(5, 3, 1, 32)
    torch.use_deterministic_algorithms(True)
    try:
        with use_backend("kernel"), recorded_choices() as choices:
            attention(qkv, cumulative_lengths([5], DEVICE), 5)
    finally:
        torch.use_deterministic_algorithms(False)
    assert choices["attention"].backend == "triton-two-pass"


@pytest.mark.parametrize("backend", ["kernel", "reference"])
@pytest.mark.parametrize(("channels", "compiled"), [(0, False), (20, False), (20, True)])
def test_qkv_attention_is_attention_after_a_linear_layer(backend, channels, compiled):
    draw = Draw(DEVICE, torch.float16 if HAS_GPU else torch.float32)
    arguments = draw.leaf(40, 24), draw.leaf(192, 24, scale=0.2), draw.leaf(192)
    bounds = cumulative_lengths([33, 0, 7], DEVICE)
    qk_scale = draw.normal(40, channels).tanh()
    factors = qk_scale.new_ones(40, 3, 1, 32)
    factors[:, 0, 0, :channels] = qk_scale
    factors[:, 1, 0, :channels] = qk_scale

    def apart(*operands):
        return attention(torch.nn.functional.linear(*operands).view(40, 3, 2, 32) * factors, bounds, 33)

    def fused(*operands):
        return qkv_attention(*operands, 2, bounds, 33, qk_scale if channels else None)

    d_outputs = draw_output_gradients(apart, arguments)
    with use_backend(backend):
        function = torch.compile(fused, fullgraph=True, backend="aot_eager") if compiled else fused
        got = forward_and_backward(function, arguments, d_outputs)
    tolerance = 3e-2 if HAS_GPU else 1e-4
    torch.testing.assert_close(got, forward_and_backward(apart, arguments, d_outputs), atol=tolerance, rtol=tolerance)


def test_qk_scale_leaves_the_callers_qkv_as_it_was():
    qkv = torch.ones(2, 3, 1, 8)
    attention(qkv, torch.tensor([0, 2]), 2, torch.zeros(2, 8))
    assert qkv.all()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_cu_seqlens_is_checked_again_once_it_is_refilled(monkeypatch, mode):
    checks = []
    monkeypatch.setattr(packing, "check_values", lambda _conditions, message: checks.append(message))
    device = DEVICE if HAS_GPU else "meta"
    tokens = torch.empty(9, device=device)

    def checks_for(bounds, limit=5):
        checks.clear()
        packing.checked_packing("cu_seqlens", bounds, "max_len", limit, tokens)
        return len(checks)

    with mode():
        bounds = cumulative_lengths([4, 5], device)
        assert checks_for(bounds) == 0  # the host has just checked it
        bounds[1:].copy_(torch.tensor([1, 9]))
        assert [checks_for(bounds), checks_for(bounds), checks_for(bounds, 4)] == [2, 0, 2]
        own = torch.tensor([0, 4, 9], device=device)
        checks_for(own)
        own.copy_(torch.tensor([0, 1, 9]))
        assert checks_for(own) == 2


@needs_gpu
@pytest.mark.parametrize("backend", ["kernel", "library"])
def test_keys_that_no_query_sees_get_no_gradient(backend):
    draw = Draw(DEVICE, torch.bfloat16)
    queries, kv = draw.leaf(70, 2, 64), draw.leaf(200, 2, 2, 64)
    torch.full_like(kv, torch.nan)  # freed at once, so that an unwritten gradient would show
    with use_backend(backend):
        subset_attention(
            queries, cumulative_lengths([70, 0], DEVICE), 70, kv, cumulative_lengths([50, 150], DEVICE), 150
        ).sum().backward()
    assert not kv.grad[50:].any()


@pytest.mark.parametrize("dim", [32, 24])
def test_attention_is_softmax_within_each_sequence(dim):
    qkv = torch.randn(9, 3, 2, dim, dtype=torch.float64)
    sequence = torch.tensor([0] * 4 + [2] * 5)
    scores = torch.einsum("qhd,khd->hqk", qkv[:, 0], qkv[:, 1]) / dim**0.5
    weights = scores.masked_fill(sequence[:, None] != sequence, -torch.inf).softmax(-1)
    expected = torch.einsum("hqk,khd->qhd", weights, qkv[:, 2])
    bounds = torch.tensor([0, 4, 4, 9], dtype=torch.int32)
    torch.testing.assert_close(attention(qkv, bounds, 5), expected)
    chosen = subset_attention(qkv[[1, 6, 8], 0], torch.tensor([0, 1, 1, 3]), 2, qkv[:, 1:], bounds, 5)
    torch.testing.assert_close(chosen, expected[[1, 6, 8]])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"qkv": torch.zeros(9, 2, 2, 32)}, ValueError, r"qkv must have shape \[tokens, 3"),
        ({"qkv": torch.zeros(9, 3, 2, 32, dtype=torch.int32)}, TypeError, "qkv must have dtype"),
        ({"cu_seqlens": torch.tensor([0.0, 9.0])}, TypeError, "cu_seqlens must have dtype"),
        ({"cu_seqlens": [0, 9]}, TypeError, "cu_seqlens must be a tensor"),
        ({"cu_seqlens": torch.tensor([0, 9], device="meta")}, ValueError, "must be on device cpu"),
        ({"cu_seqlens": torch.tensor([0, 4, 8])}, ValueError, "rise from 0 to the number of tokens"),
        ({"cu_seqlens": torch.tensor([1, 4, 9])}, ValueError, "rise from 0"),
        ({"cu_seqlens": torch.tensor([0, 5, 4, 9])}, ValueError, "rise from 0"),
        ({"max_len": 4}, ValueError, "max_len is less than the longest"),
        ({"max_len": 5.0}, TypeError, "max_len must be an int"),
        ({"key_weights": torch.ones(8)}, ValueError, r"key_weights must have shape \[9\]"),
        ({"key_weights": torch.zeros(9)}, ValueError, "key_weights must be positive"),
        ({"key_weights": torch.ones(9, requires_grad=True)}, ValueError, "get no gradient"),
        ({"qk_scale": torch.ones(8, 32)}, ValueError, r"qk_scale must have shape \[9, channels"),
        ({"qk_scale": torch.ones(9, 33)}, ValueError, "1 to 32 channels, not 33"),
        ({"qk_scale": torch.ones(9, 4, requires_grad=True)}, ValueError, "gets no gradient"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    good = {"qkv": torch.zeros(9, 3, 2, 32), "cu_seqlens": torch.tensor([0, 4, 9]), "max_len": 5}
    with pytest.raises(error, match=message):
        attention(**good | change)
