from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from tests.dropin.support import (
    HOLES,
    IMAGES,
    AuthorsBlock,
    X,
    accelerated,
    assert_same,
    assert_unchanged,
    from_transformers,
    on_our_ops,
    outcome,
    stirred,
    timm_vit,
    torch_encoder,
    tvlt,
    vit,
)
from tests.kernels.support import DEVICE, HAS_GPU, seeds
from tvlt_fast import accelerated_modules
from tvlt_fast.dropin import masks
from tvlt_kernels import use_backend


@pytest.fixture(scope="module")
def pair():
    block = stirred(AuthorsBlock()).to(DEVICE)
    return block, accelerated(block)


@pytest.fixture
def reads(monkeypatch):
    """Treats masks as if they were on a GPU, and counts how often one is read back."""
    monkeypatch.setattr(masks, "waits", lambda mask: True)
    monkeypatch.setattr(masks, "_read", mock.Mock(wraps=masks._read))
    return masks._read


@pytest.mark.parametrize("backend", ["auto", "kernel", "library"])
@settings(max_examples=5)
@given(st.sampled_from([17, 1, 33]), st.sampled_from([torch.bool, torch.float32, torch.int64]), seeds)
def test_the_authors_block_with_any_holes(pair, backend, length, dtype, seed):
    torch.manual_seed(seed)
    x = torch.randn(2, length, 64).to(DEVICE)
    mask = torch.rand(2, length) < torch.tensor([[0.1], [0.9]])
    mask[:, seed % length] = True

    def call(block):
        with torch.autocast(DEVICE.type, torch.float16, enabled=HAS_GPU):
            return block(x, mask.to(DEVICE, dtype))

    with use_backend(backend):
        assert_unchanged(pair[0], call, 1, pair[1], tolerance=1e-2 if HAS_GPU else 1e-4)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_the_square_masks_that_transformers_makes_of_padding(implementation):
    model = from_transformers("SiglipTextModel", vocab_size=20, attn_implementation=implementation)
    tokens = torch.randint(20, (3, 21))
    assert_unchanged(model, lambda model: model(tokens, attention_mask=HOLES.long())[0], 2)


def test_a_vits_padding_mask():
    model = vit(patch_size=8)
    if hasattr(model, "prune_heads"):
        pytest.skip("transformers 4's ViT takes no mask")
    assert_unchanged(model, lambda model: model(IMAGES[:3], attention_mask=HOLES[:, :17])[0], 2)


@pytest.mark.parametrize(
    ("mask", "blocks"),
    [
        (HOLES[:, None, None], 1),
        (HOLES[:, None, None].expand(-1, -1, 21, -1), 1),
        (-1e4 * ~HOLES[:, None, None].repeat(1, 1, 21, 1), 1),
        (torch.zeros(3, 1, 1, 21), 1),
        (-2.0 * ~HOLES[:, None, None], 0),
        (torch.ones(3, 1, 21, 21).bool().tril(), 0),
        (torch.ones(21, 21).bool().tril(), 0),
        (torch.zeros(3, 1, 1, 21, requires_grad=True), 0),
    ],
    ids=["keys", "pairs", "BERT's", "hides none", "a bias", "causal", "causal for all", "learnt"],
)
def test_only_masks_that_hide_keys_are_taken(mask, blocks):
    assert_unchanged(timm_vit().blocks[0], lambda block: block(X, attn_mask=mask), blocks)


def test_a_square_mask_is_not_taken_for_a_row_of_keys_each():
    causal = torch.ones(3, 3).bool().tril()
    assert_unchanged(timm_vit().blocks[0], lambda block: block(X[:, :3], attn_mask=causal), 0)


def test_a_block_may_mean_the_opposite_by_its_mask():
    class Inverted(AuthorsBlock):
        def forward(self, x, mask=None):
            return super().forward(x, None if mask is None else ~mask)

    assert_unchanged(stirred(Inverted()), lambda block: block(X, HOLES), 1)


def test_a_mask_is_read_once_until_it_changes(reads):
    block = stirred(AuthorsBlock())
    mask = HOLES.clone()
    x = X.clone().requires_grad_()

    def call(block):
        return checkpoint(block, block(x=x, mask=mask), mask, use_reentrant=True)

    fast = assert_unchanged(block, call, 3)
    assert reads.call_count == 1
    mask[:, :9] = True
    assert_unchanged(block, call, 3, fast)
    assert reads.call_count == 2


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_inference_mode_does_not_wait_for_a_mask_at_every_block(reads, dtype):
    model = torch_encoder().eval()
    fast = accelerated(model)
    with torch.inference_mode():
        mask = ~HOLES if dtype == torch.bool else torch.zeros(3, 21).masked_fill(~HOLES, -torch.inf)
        for _ in range(2):
            with on_our_ops(1):
                got = fast.layers[0](X, src_key_padding_mask=mask)
            torch.testing.assert_close(got, model.layers[0](X, src_key_padding_mask=mask), atol=1e-4, rtol=0)
            mask[:, :9] = 0
    assert reads.call_count == 0


def test_torch_compile_makes_one_graph_that_serves_any_mask():
    model = tvlt().encoder
    fast = accelerated(model)
    compiled = torch.compile(fast, fullgraph=True, backend="aot_eager")
    padding = torch.zeros(3, 1, 1, 21).masked_fill(~HOLES[:, None, None], torch.finfo().min)
    for mask in (padding, padding.clamp(min=-1)):

        def call(encoder, mask=mask):
            return encoder(X, mask, return_dict=False)[0]

        assert_same(*(dict(enumerate(outcome(encoder, call).values())) for encoder in (compiled, model)))
    assert len(accelerated_modules(fast)) == 2


def test_a_compiled_row_with_no_keys_is_as_on_sdpa():
    block = timm_vit().blocks[0]
    fast = accelerated(block)
    fast.compile(fullgraph=True, backend="aot_eager")
    mask = (HOLES & torch.tensor([[True], [False], [True]]))[:, None, None]
    assert_same(*(outcome(model, lambda block: block(X, mask)) for model in (fast, block)))
    assert accelerated_modules(fast) == [""]
