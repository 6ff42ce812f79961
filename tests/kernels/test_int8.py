"""The int8 ops: each kernel against its reference, and the references against float32."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

import tvlt_kernels as ops
from tests.kernels.support import seeds, strided, token_counts
from tvlt_kernels.backend import choice
from tvlt_kernels.backend.op import CPU_OPS, Draw, Problem
from tvlt_kernels.device_code import avx512 as kernels
from tvlt_kernels.ops.int8 import example_product

HERE = Path(__file__).parent
CPU = torch.device("cpu")
needs_kernels = pytest.mark.skipif(ops.int8_obstacle() is not None, reason=str(ops.int8_obstacle()))
widths = st.sampled_from([1, 15, 17, 63, 64, 65, 192, 200])


def both(function, *arguments):
    """The kernel's result, and the reference's."""
    results = []
    for backend in ("kernel", "reference"):
        with ops.use_backend(backend), ops.recorded_choices() as choices:
            results.append(function(*arguments))
        assert {each.route for each in choices.values()} == {backend}
    return results


def assert_same_rounding(got, expected):
    """Only values that lie next to halfway between two steps may differ."""
    torch.testing.assert_close(got.scales, expected.scales, rtol=5e-4, atol=1e-6)
    steps = (got.values.int() - expected.values.int()).abs()[expected.scales > 1e-3]
    assert (steps <= 1).all()
    assert steps.sum() <= 2 + 0.02 * steps.numel()


@needs_kernels
@given(
    token_counts, widths, st.sampled_from(kernels.ACTIVATIONS), st.sampled_from(["floats", "product", "no bias"]), seeds
)
def test_quantize_matches_reference(tokens, width, activation, kind, seed):
    product = example_product(Draw(CPU, torch.float32, seed), tokens, width + 3).columns(3)
    x = {"floats": strided(3 * product.dequantized()), "product": product, "no bias": product._replace(bias=None)}[kind]
    assert_same_rounding(*both(ops.quantize, x, activation))


@needs_kernels
@pytest.mark.parametrize("activation", ops.ACTIVATIONS)
def test_activations_hold_over_their_whole_range(activation):
    """A row of one channel keeps its magnitude exactly, in its scale."""
    x = torch.cat([torch.linspace(-12, 12, 2001), torch.tensor([-1e9, -300, 300, 1e9])])[:, None]
    got, _expected = both(ops.quantize, x, activation)
    values = got.values[:, 0] * got.scales * 8
    torch.testing.assert_close(values, ops.ACTIVATIONS[activation](x[:, 0]), rtol=2e-4, atol=6e-5)


@needs_kernels
@given(token_counts, widths, st.booleans(), seeds)
def test_add_norm_quantize_and_add_dequantize_match_reference(tokens, width, has_branch, seed):
    draw = Draw(CPU, torch.float32, seed)
    residual = draw.normal(tokens, width) + 20
    branch = example_product(draw, tokens, width)
    norm = map(strided, draw.normal(2, width))
    (stream, got), (expected_stream, expected) = both(
        ops.add_norm_quantize, residual, branch if has_branch else None, *norm
    )
    torch.testing.assert_close(stream, expected_stream)
    assert_same_rounding(got, expected)
    torch.testing.assert_close(*both(ops.add_dequantize, residual, branch))


@pytest.mark.parametrize("backend", [pytest.param("kernel", marks=needs_kernels), "reference"])
def test_a_linear_layer_keeps_its_precision_beside_an_outlier_or_an_offset(backend):
    draw = Draw(CPU, torch.float32)
    x = draw.normal(40, 200)
    x[:20, 7] = 100
    x[20:] += 5
    weight = draw.normal(30, 200)
    weight[:, 7] = 0  # so the outlier adds only error
    bias = draw.normal(30)
    with ops.use_backend(backend):
        got = ops.int8_linear(ops.quantize(x), ops.quantize(weight), bias).dequantized()
    expected = F.linear(x, weight, bias)
    errors = (got - expected).unflatten(0, (2, 20)).norm(dim=(1, 2)) / expected.unflatten(0, (2, 20)).norm(dim=(1, 2))
    assert errors[0] < 0.08  # 0.24 without the rotation
    assert errors[1] < 0.012  # 0.021 without its signs


def attention_arguments(draw, counts, heads, dim, is_weighted=False):
    queries, keys = zip(*counts, strict=True)
    weights = draw.normal(sum(keys)).exp() if is_weighted else None
    q = example_product(draw, sum(queries), heads * dim).dequantized()
    kv = example_product(draw, sum(keys), 2 * heads * dim)
    return q, ops.cumulative_lengths(queries, CPU), kv, ops.cumulative_lengths(keys, CPU), heads, weights


def relative_error(got, expected):
    return float((got - expected).norm() / expected.norm().clamp(min=1e-9))


@needs_kernels
@given(
    st.lists(st.tuples(token_counts, token_counts | st.sampled_from([255, 256, 257, 600])), min_size=1, max_size=3),
    st.integers(1, 3),
    st.sampled_from([8, 32, 64, 72, 128]),
    st.booleans(),
    seeds,
)
@example([(1, 600), (0, 17), (5, 0), (129, 257)], 2, 64, True, 0)
def test_attention_matches_reference(counts, heads, dim, is_weighted, seed):
    arguments = attention_arguments(Draw(CPU, torch.float32, seed), counts, heads, dim, is_weighted)
    got, expected = both(ops.int8_attention, *arguments)
    assert got.shape == expected.shape
    assert relative_error(got, expected) < 0.03


@needs_kernels
@pytest.mark.parametrize("case", ["one key draws half", "large common parts", "far below zero"])
def test_attention_on_what_trained_models_do(case):
    draw = Draw(CPU, torch.float32)
    q = 0.5 * draw.normal(12, 64)
    kv = draw.normal(2000, 128)
    if case == "one key draws half":  # each other key's probability is under 1/255 of its own
        q[:, 0] = 8
        kv[:, 0] = 0
        kv[5, 0] = 8.5
        kv[1000:1500, 0] = 1.5  # and these matter, as their values are not the mean's
        kv[1000:1500, 64:] += 2
        kv[500:1000, 64:] -= 2
    elif case == "large common parts":
        q[:, 3] += 6
        kv[:, [9, 70]] += 200
    else:
        q += 3
        kv[:, :64] = kv[:, :64] / 4 - 30
    bounds = ops.cumulative_lengths([12], CPU), ops.cumulative_lengths([2000], CPU)
    got, expected = both(ops.int8_attention, q, bounds[0], kv, bounds[1], 1)
    assert (got - expected).abs().max() < 0.03


@needs_kernels
@pytest.mark.parametrize("column", [0, 64], ids=["a key", "a value"])
def test_nan_is_passed_on_and_stays_within_its_sequence(column):
    q, cu_queries, kv, cu_keys, *_ = attention_arguments(Draw(CPU, torch.float32), [(3, 300), (2, 9)], 1, 64)
    kv = kv.dequantized()
    kv[2, column] = torch.nan
    q[4, 0] = torch.nan
    out = ops.int8_attention(q, cu_queries, kv, cu_keys, 1)
    assert out[:3].isnan().any(1).all()
    assert out[4].isnan().any()
    assert ops.quantize(kv, "relu").scales.isnan().nonzero().tolist() == [[2]]
    assert ops.int8_attention(q.nan_to_num(), cu_queries, kv, cu_keys, 1)[3:].isfinite().all()


@needs_kernels
def test_results_do_not_depend_on_the_threads_or_the_batch():
    q, cu_queries, kv, cu_keys, heads, _ = attention_arguments(Draw(CPU, torch.float32), [(150, 300)], 3, 64)
    threads = torch.get_num_threads()
    results = []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            results.append([ops.int8_attention(q, cu_queries, kv, cu_keys, heads), *ops.quantize(kv, "gelu")])
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)
    kv = kv.dequantized()
    bounds = torch.tensor([0, 150, 300]), torch.tensor([0, 300, 600])
    beside_another = ops.int8_attention(torch.cat([9 * q, q]), bounds[0], torch.cat([-kv, kv]), bounds[1], heads)
    assert torch.equal(beside_another[150:], ops.int8_attention(q, cu_queries, kv, cu_keys, heads))


@needs_kernels
@pytest.mark.parametrize("name", CPU_OPS)
def test_each_kernel_passes_its_first_check_and_opcheck(name):
    op = CPU_OPS[name]
    variant = op.base_variants[-1]
    assert choice.tried(op, Problem(variant, CPU, torch.float32)).backend == "avx512"
    arguments = op.example(Draw(CPU, torch.float32), variant, 16)
    report = torch.library.opcheck(getattr(torch.ops.tvlt_kernels, name), arguments)
    assert set(report.values()) == {"SUCCESS"}


@needs_kernels
def test_a_wrong_kernel_is_not_chosen(monkeypatch, caplog):
    monkeypatch.setattr(kernels, "ACTIVATIONS", ("none", "relu", "-", "-", "gelu"))
    outcome = choice.tried(CPU_OPS["quantize"], Problem(("gelu",), CPU, torch.float32))
    assert outcome.backend == "reference"
    assert "failed its check" in caplog.text


def test_a_processor_without_vnni_gets_the_reference_and_the_reason(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: False)
    monkeypatch.setattr(kernels, "obstacle", kernels.obstacle.__wrapped__)
    outcome = choice.tried(CPU_OPS["int8_attention"], Problem((64,), CPU, torch.float32))
    assert (outcome.backend, outcome.reason) == ("reference", "avx512 cannot run: this processor lacks AVX-512 VNNI")


def test_bad_arguments_are_named_before_any_address_is_passed():
    product = example_product(Draw(CPU, torch.float32), 4, 16)
    bounds = torch.tensor([0, 4])
    calls = {
        "x must have dtype": lambda: ops.quantize(torch.zeros(4, 16, dtype=torch.float64)),
        "must be on device cpu": lambda: ops.quantize(torch.zeros(4, 16, device="meta")),
        "int8 has no gradient": lambda: ops.quantize(torch.zeros(4, 16, requires_grad=True)),
        "activation must be": lambda: ops.quantize(product, "swish"),
        "row_scales must have shape": lambda: ops.quantize(product._replace(row_scales=torch.ones(3))),
        "branch must have shape": lambda: ops.add_dequantize(torch.zeros(4, 17), product),
        "weight must have shape": lambda: ops.add_norm_quantize(torch.zeros(4, 17), None, *torch.ones(2, 16)),
        "kv must have shape": lambda: ops.int8_attention(product, bounds, product, bounds, 1),
        "among 3 heads": lambda: ops.int8_attention(product.columns(8), bounds, product, bounds, 3),
        "cu_seqlens must rise": lambda: ops.int8_attention(product.columns(8), bounds, product, bounds + 1, 1),
        "cu_queries must rise": lambda: ops.int8_attention(product.columns(8), 2 * bounds, product, bounds, 1),
    }
    for message, call in calls.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@pytest.mark.skipif(not torch.cpu._is_vnni_supported(), reason="needs AVX-512 VNNI")
@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_kernels_stay_within_their_memory(tmp_path):
    sources = HERE.parents[1] / "csrc"
    flags = ["-std=c++17", "-O1", "-fopenmp", "-march=cascadelake", "-fsanitize=address,undefined", f"-I{sources}"]
    files = (
        HERE / "int8_sanitized.cpp",
        *(sources / f"cpu/{name}.cpp" for name in ("attention", "dot_products", "quantize")),
    )
    subprocess.run(["g++", *flags, "-fno-sanitize-recover", *files, "-o", tmp_path / "sanitized"], check=True)
    assert subprocess.check_output(tmp_path / "sanitized", text=True) == "0 outputs were not written\n"


@needs_kernels
@given(seeds, st.sampled_from([0, 1, 7, 400]), widths)
def test_dot_products_of_unit_vectors_are_within_float16s_precision(seed, rows, width):
    draw = Draw("cpu", torch.float32, seed)
    vectors = F.normalize(draw.normal(rows, width)).half()
    query = F.normalize(draw.normal(width), dim=0)
    exact = (vectors.double() @ query.double()).float()
    got, expected = both(ops.dot_products, strided(vectors), strided(query))
    torch.testing.assert_close(got, exact, rtol=0, atol=1e-6)
    torch.testing.assert_close(expected, exact, rtol=0, atol=2**-10)
