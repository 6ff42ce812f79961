"""What we wrap around other people's kernels. On a CPU, plain PyTorch stands in for the kernels themselves."""

import sys

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from tests.kernels.support import DEVICE, needs_gpu
from tvlt_kernels import cumulative_lengths
from tvlt_kernels.backend.measure import Accuracy, draw_output_gradients, forward_and_backward
from tvlt_kernels.backend.op import Draw, Problem
from tvlt_kernels.ops import attention_libraries
from tvlt_kernels.ops.attention import OP
from tvlt_kernels.ops.attention_variants import variant_of


def packed_attention(plans):
    """As strict as cuDNN: it takes no empty sequence. It notes the sizes that it would plan for."""

    def attend(q, k, v, cu_q, cu_k, max_q, max_k):
        assert cu_q.dtype == torch.int32
        assert 0 < cu_q.diff().min() <= cu_q.diff().max() <= max_q
        plans.add((len(q), len(cu_q), max_q))
        used = int(cu_q[-1])
        out = OP.reference(torch.stack([q, k, v], 1)[:used], None, cu_k, cu_q, max_k, max_q, None, None)
        return torch.cat([out, torch.full_like(q[used:], torch.nan)])

    return attend


def arguments_for(lengths, dim=8):
    bounds = cumulative_lengths(lengths, "cpu")
    qkv = Draw("cpu", torch.float64).leaf(sum(lengths), 3, 1, dim)
    return qkv, None, bounds, bounds, max(lengths), max(lengths), None, None


@given(st.lists(st.integers(0, 40), min_size=1, max_size=20).filter(any))
@example([0, 5, 0, 0, 3, 0])
@example([7, 7, 7])
def test_padding_for_cudnn_changes_no_result(lengths):
    arguments = arguments_for(lengths)
    d_outputs = draw_output_gradients(OP.reference, arguments)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention_libraries, "varlen_attn", packed_attention(set()))
        patch.setattr(attention_libraries, "sdpa_kernel", lambda _backend: torch.enable_grad())
        got = forward_and_backward(OP.backend("cudnn").run, arguments, d_outputs)
    torch.testing.assert_close(got, forward_and_backward(OP.reference, arguments, d_outputs))


def test_ragged_batches_share_a_few_cudnn_plans(monkeypatch):
    plans = set()
    monkeypatch.setattr(attention_libraries, "varlen_attn", packed_attention(plans))
    monkeypatch.setattr(attention_libraries, "sdpa_kernel", lambda _backend: torch.enable_grad())
    batches = torch.randint(165, 209, (40, 32)).tolist()
    for lengths in batches:
        OP.backend("cudnn").run(*arguments_for(lengths, dim=1))
    assert len(set(map(sum, batches))) > 30
    assert len(plans) <= 2


@given(st.integers(1, 2**31))
def test_a_bucket_wastes_at_most_an_eighth(count):
    assert count <= attention_libraries.bucket(count) <= count * 9 / 8


def test_flash_takes_our_arguments_and_has_a_backward():
    qkv, _, bounds, *_ = arguments_for([5, 3])
    qkv = qkv.detach().to("meta", torch.float16).requires_grad_()
    out = OP.backend("flash").run(qkv, None, bounds.to("meta"), bounds.to("meta"), 5, 5, None, None)
    assert out.shape == (8, 1, 8)
    assert "FlashAttentionBackward" in out.grad_fn.name()


@pytest.mark.parametrize(
    ("requires", "packages", "refusal"),
    [("mslk", [], "pip install -U mslk --index-url"), ("mslk", ["mslk"], None), ("torch", [], None)],
    ids=["the empty mslk", "the real mslk", "an older xformers"],
)
def test_xformers_refuses_without_the_real_mslk_and_names_the_fix(monkeypatch, tmp_path, requires, packages, refusal):
    for name in "xformers-1.dist-info", "xformers", *packages:
        (tmp_path / name).mkdir()
    (tmp_path / "xformers-1.dist-info/METADATA").write_text(f"Name: xformers\nVersion: 1\nRequires-Dist: {requires}\n")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    reason = attention_libraries._why_xformers_cannot_run.__wrapped__()
    assert refusal in reason if refusal else reason is None


@needs_gpu
@pytest.mark.parametrize("variant", OP.base_variants, ids=str)
@pytest.mark.parametrize("name", [backend.name for backend in attention_libraries.LIBRARIES])
def test_each_library_is_right_on_ordinary_inputs(name, variant):
    if refusal := OP.backend(name).refusal(Problem(variant, DEVICE, torch.bfloat16)):
        pytest.skip(refusal)
    accuracy = Accuracy(OP, OP.example(Draw(DEVICE, torch.bfloat16), variant, 4000))
    assert accuracy.share_used(OP.backend(name).run) <= 1


@pytest.mark.parametrize(
    ("lengths", "max_queries", "expected"),
    [
        ([2081] * 3, None, ("long", "even")),
        ([520, 519], None, ("medium", "ragged")),
        ([197], None, ("short", "ragged")),
        ([192, 192], None, ("short", "ragged")),
        ([2081] * 3, 1, ("long", "cls")),
        ([1568, 512], 1176, ("long", "subset")),
    ],
)
def test_each_kind_of_call_has_a_trial_of_its_own(lengths, max_queries, expected):
    assert variant_of(sum(lengths), 64, len(lengths), max(lengths), max_queries)[1:3] == expected


@pytest.mark.parametrize("variant", OP.base_variants + OP.other_variants, ids=str)
def test_a_trial_is_timed_on_the_kind_of_call_that_it_decides(variant):
    arguments = OP.example(Draw("cpu", torch.bfloat16), variant, 4500)
    packed, queries, cu_keys, _, max_keys, max_queries, _, weights = arguments
    sizes = len(packed), packed.shape[3], len(cu_keys) - 1, max_keys, None if queries is None else max_queries
    assert variant_of(*sizes, weights is not None) == variant


@pytest.mark.parametrize("backend", attention_libraries.LIBRARIES, ids=lambda backend: backend.name)
def test_libraries_refuse_key_weights(backend):
    problem = Problem(variant_of(900, 64, 2, 500, None, is_weighted=True), DEVICE, torch.bfloat16)
    assert backend.requirements[-1](problem) == "it takes no key weights"
