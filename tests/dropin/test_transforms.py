"""Whatever could be done with a model can still be done."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests.dropin.support import (
    HOLES,
    IMAGES,
    AuthorsBlock,
    X,
    accelerated,
    assert_same,
    assert_unchanged,
    on_our_ops,
    outcome,
    stirred,
    timm_vit,
    torch_encoder,
    vit,
)
from tests.kernels.support import DEVICE, HAS_GPU
from tvlt_fast import accelerate, accelerated_modules
from tvlt_kernels import use_backend

EXPORTS = {
    "trace": lambda model, x: torch.jit.trace(model, x, check_trace=False),
    "script": lambda model, x: torch.jit.script(model),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.*", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("how", EXPORTS)
def test_traces_and_exports_hold_the_original_code(how):
    blocks = timm_vit(init_values=0.5).blocks.eval()
    fast = accelerated(blocks)
    with on_our_ops(0):
        exported = EXPORTS[how](fast, X)
        assert torch.equal(exported(-X), blocks(-X))
    assert_unchanged(blocks, lambda model: model(X), 2, fast)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_torchs_encoder_can_be_scripted():
    model = torch_encoder()
    torch.testing.assert_close(torch.jit.script(accelerated(model))(X), model(X))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export(dynamo, tmp_path):
    pytest.importorskip("onnxscript", reason="onnxscript is not installed")
    runtime = pytest.importorskip("onnxruntime", reason="onnxruntime is not installed")
    model = vit().eval()
    path = tmp_path / "model.onnx"
    with use_backend("kernel"):
        torch.onnx.export(accelerated(model), (IMAGES,), path, input_names=["images"], dynamo=dynamo, verbose=False)
    got = runtime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"images": -IMAGES.numpy()})[0]
    torch.testing.assert_close(torch.from_numpy(got), model(-IMAGES)[0], atol=1e-4, rtol=0)


def dual(block):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(block(forward_ad.make_dual(X, X.flip(0)), HOLES)).tangent


@pytest.mark.parametrize(
    "transform",
    [
        dual,
        lambda block: torch.func.jvp(block, (X,), (X.flip(0),))[1],
        lambda block: torch.func.vmap(torch.func.grad(lambda row: block(row[None]).square().sum()))(X),
    ],
    ids=["forward mode", "jvp", "per-sample gradients"],
)
def test_other_ways_to_differentiate(transform):
    block = stirred(AuthorsBlock())
    fast = accelerated(block)
    with use_backend("kernel"):
        assert torch.equal(transform(fast), transform(block))


def gradient_penalty(run):
    x = X[:2, :9].to(DEVICE).requires_grad_()
    with torch.autocast(DEVICE.type, torch.float16, enabled=HAS_GPU):
        out = run(x)
    (gradient,) = torch.autograd.grad(out.square().mean(), x, create_graph=True)
    return out + 1e3 * gradient


def meta_learning(block):
    weights = dict(block.named_parameters())
    x = X[:2, :9].to(DEVICE)
    with torch.autocast(DEVICE.type, torch.float16, enabled=HAS_GPU):
        for _ in range(2):
            loss = torch.func.functional_call(block, weights, x).square().mean()
            gradients = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
            weights = {name: weights[name] - 0.1 * step for name, step in zip(weights, gradients, strict=True)}
        return torch.func.functional_call(block, weights, x)


def replica(module):
    """As DataParallel makes one for each GPU."""
    copied = module._replicate_for_data_parallel()
    copied._modules = {name: replica(child) for name, child in module._modules.items()}
    for name, weight in module._parameters.items():
        setattr(copied, name, None if weight is None else 1.5 * weight)
    return copied


@pytest.mark.parametrize(
    "call",
    [
        lambda block: gradient_penalty(lambda x: block(block(x), HOLES[:2, :9].to(DEVICE))),
        lambda block: gradient_penalty(lambda x: checkpoint(block, x, use_reentrant=False)),
        lambda block: gradient_penalty(replica(block)),
        meta_learning,
    ],
    ids=["gradient penalty", "checkpointed", "in a replica", "meta-learning"],
)
def test_second_derivatives(call):
    block = stirred(AuthorsBlock()).to(DEVICE)
    fast = accelerated(block)
    with use_backend("kernel"):
        assert_same(outcome(fast, call), outcome(block, call), 3e-2 if HAS_GPU else 1e-4)
    assert accelerated_modules(fast) == [""]


def test_second_derivatives_see_the_same_stochastic_depth():
    block = timm_vit(drop_path_rate=0.5).blocks[1].to(DEVICE)
    block.attn.fused_attn = False
    fast = accelerated(block)
    with use_backend("kernel"):
        assert_same(outcome(fast, gradient_penalty), outcome(block, gradient_penalty), 3e-2 if HAS_GPU else 1e-4)
    assert accelerated_modules(fast) == [""]


def test_second_derivatives_of_a_model_on_sdpa():
    model = torch_encoder().to(DEVICE)
    with use_backend("kernel"), sdpa_kernel(SDPBackend.MATH):
        assert_unchanged(model, gradient_penalty, 0)


def test_data_parallels_replicas_run_on_their_own_weights():
    assert_unchanged(torch_encoder().layers[0], lambda block: replica(block)(X), 1)


def test_a_flop_count_still_has_every_layer():
    counts = []
    block = stirred(AuthorsBlock())
    for model in (block, accelerated(block)):
        with use_backend("kernel"), FlopCounterMode(display=False) as counter:
            model(X)
        counts.append(counter.get_flop_counts())
    assert counts[0] == counts[1]


def test_blocks_that_are_compiled_one_by_one_share_a_graph():
    graphs = []
    model = torch_encoder()
    fast = accelerated(model)
    torch.compiler.reset()

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    for layer in fast.layers:
        layer.compile(fullgraph=True, backend=backend)
    assert_same(outcome(fast, lambda model: model(X.clone().requires_grad_())), outcome(model, lambda model: model(X)))
    assert len(graphs) == 1
    assert "tvlt_kernels" in graphs[0].code


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_whole_model_compiles_to_one_graph(checkpointed):
    model = vit("Dinov2Model", patch_size=8)
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    fast = accelerated(model)
    torch.compiler.reset()
    fast.compile(fullgraph=True, backend="aot_eager", dynamic=not checkpointed)
    assert_same(outcome(fast, lambda model: model(IMAGES)[0]), outcome(model, lambda model: model(IMAGES)[0]))
    assert len(accelerated_modules(fast)) == 2


def test_a_model_may_be_accelerated_before_it_has_weights():
    model = torch_encoder()
    fast = accelerate(copy.deepcopy(model).to("meta"), always=True)
    assert fast(X.to("meta")).shape == X.shape
    fast.to_empty(device="cpu").load_state_dict(model.state_dict())
    assert_unchanged(model, lambda model: model(X), 2, fast)


def test_accelerating_changes_nothing_else_and_survives_copying():
    block = stirred(AuthorsBlock(width=32))
    fast = copy.deepcopy(block)
    parameters = list(fast.parameters())
    state = torch.get_rng_state()
    with torch.inference_mode():
        assert accelerate(accelerate(fast), always=True) is fast
    assert torch.equal(torch.get_rng_state(), state)
    assert all(ours is theirs for ours, theirs in zip(fast.parameters(), parameters, strict=True))
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert_unchanged(block, lambda block: block(X[..., :32], HOLES), 1, twin)


def test_a_model_is_freed_as_soon_as_it_is_dropped():
    gc.disable()
    try:
        fast = accelerated(AuthorsBlock())
        fast(X, HOLES).sum().backward()
        weight = weakref.ref(fast.mlp.fc1.weight)
        del fast
        assert weight() is None
    finally:
        gc.enable()
