import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from tests.kernels.support import DEVICE, assert_kernel_is_accurate, every_dot_dtype, needs_gpu, seeds, token_counts
from tvlt_kernels import attention, cumulative_lengths, subset_attention, use_backend
from tvlt_kernels.backend.op import Draw
from tvlt_kernels.backend.tiles import default_tiles
from tvlt_kernels.ops.attention import OP


def self_attention_arguments(qkv, lengths):
    bounds = cumulative_lengths(lengths, DEVICE)
    return qkv, None, bounds, bounds, max(lengths), max(lengths)


@every_dot_dtype
@given(st.lists(token_counts, min_size=1, max_size=3), st.sampled_from([32, 64]), st.booleans(), seeds)
@example([0, 1, 127, 0, 129], 64, True, 0)
@example([128, 65, 0], 32, False, 0)
@example([40], 16, False, 0)
@example([40], 128, False, 0)
def test_kernel_matches_reference(dtype, lengths, dim, scatter, seed):
    qkv = Draw(DEVICE, dtype, seed).leaf(sum(lengths), 3, 2, dim)
    assert_kernel_is_accurate(OP, (dim,), self_attention_arguments(qkv, lengths), scatter=scatter)


@every_dot_dtype
@given(st.lists(st.tuples(token_counts, token_counts), min_size=1, max_size=3), st.booleans(), seeds)
@example([(1, 150), (0, 17), (5, 0), (129, 33)], False, 0)
def test_kernel_matches_reference_on_a_subset_of_queries(dtype, counts, scatter, seed):
    (queries, keys), draw = zip(*counts, strict=True), Draw(DEVICE, dtype, seed)
    tensors = draw.leaf(sum(keys), 2, 2, 32), draw.leaf(sum(queries), 2, 32)
    bounds = cumulative_lengths(keys, DEVICE), cumulative_lengths(queries, DEVICE)
    assert_kernel_is_accurate(OP, (32,), (*tensors, *bounds, max(keys), max(queries)), scatter=scatter)


@every_dot_dtype
@pytest.mark.parametrize("one_pass", [0, 1])
@pytest.mark.parametrize("logits", ["sharp", "far below zero"])
def test_kernel_on_extreme_logits(dtype, logits, one_pass):
    qkv = Draw(DEVICE, dtype).normal(200, 3, 2, 64)
    if logits == "sharp":
        qkv[:, :2] *= 6
    else:  # the padding of a key tile then scores far above every real key
        qkv[:, 0] += 5
        qkv[:, 1] -= 5
    tiles = default_tiles("attention", (64,), 86)
    tiles["key_gradient"] |= {"ONE_PASS": one_pass}
    assert_kernel_is_accurate(OP, (64,), self_attention_arguments(qkv.requires_grad_(), [130, 70]), tiles=tiles)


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
    ],
)
def test_bad_arguments_are_named(change, error, message):
    good = {"qkv": torch.zeros(9, 3, 2, 32), "cu_seqlens": torch.tensor([0, 4, 9]), "max_len": 5}
    with pytest.raises(error, match=message):
        attention(**good | change)
