import copy
import inspect
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.dropin.support import AuthorsBlock, assert_unchanged, from_transformers, outcome, stirred
from tests.kernels.support import DEVICE, HAS_GPU, seeds
from tests.models.support import random_yardstick
from tvlt_fast import accelerate, accelerated_modules, hugging_face_audio_features
from tvlt_kernels import use_backend

X = torch.randn(3, 21, 64, generator=torch.Generator().manual_seed(0))
HOLES = torch.rand(3, 21, generator=torch.Generator().manual_seed(0)) < 0.6


def tvlt_inputs():
    masks = {"pixel_mask": torch.rand(2, 8) < 0.7, "audio_mask": torch.arange(16) < torch.tensor([[16], [8]])}
    values = {"pixel_values": torch.randn(2, 2, 3, 32, 32), "audio_values": torch.randn(2, 1, 32, 128)}
    return values | {name: mask.float() for name, mask in masks.items()}


def tvlt(name="TvltModel"):
    return from_transformers(name, image_size=32, num_frames=2, spectrogram_length=32)


def test_hugging_faces_tvlt_for_pretraining():
    model, inputs = tvlt("TvltForPreTraining"), tvlt_inputs()
    inputs |= {"pixel_values_mixed": -inputs["pixel_values"], "pixel_mask_mixed": inputs["pixel_mask"].flip(0)}
    fast = assert_unchanged(model, lambda each: each(**inputs, labels=torch.tensor([0.0, 1.0])).loss, 6)
    assert accelerated_modules(fast) == ["tvlt.encoder.layer.0", "tvlt.encoder.layer.1", "decoder.decoder_layers.0"]
    assert accelerated_modules(model) == []
    assert list(fast.state_dict()) == list(model.state_dict())
    ours, theirs = fast.tvlt.encoder.layer[0], model.tvlt.encoder.layer[0]
    assert isinstance(ours, type(theirs))
    assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)


def test_hugging_faces_tvlt_for_classification_with_gradient_checkpointing():
    model, inputs = tvlt("TvltForAudioVisualClassification"), tvlt_inputs()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_unchanged(model, lambda each: each(**inputs).logits, 4)


@pytest.mark.parametrize(
    ("more", "blocks"),
    [
        ({}, 2),
        ({"output_hidden_states": True}, 2),
        ({"output_attentions": True}, 0),
        ({"pixel_mask": torch.zeros(2, 8), "audio_mask": torch.zeros(2, 16)}, 0),
    ],
    ids=["plain", "hidden states", "attention maps", "all masked"],
)
def test_hugging_faces_tvlt_at_every_token_masked_or_not(more, blocks):
    inputs = tvlt_inputs() | more
    assert_unchanged(tvlt(), lambda each: each(**inputs).last_hidden_state, blocks)


@pytest.mark.parametrize(
    ("name", "config", "shape", "blocks"),
    [
        ("ViTMAEForPreTraining", {"image_size": 64}, (2, 3, 64, 64), 3),
        ("ViTMAEModel", {"image_size": 64, "qkv_bias": False, "hidden_dropout_prob": 0.2}, (2, 3, 64, 64), 2),
        ("VideoMAEModel", {"image_size": 32, "num_frames": 4}, (2, 4, 3, 32, 32), 2),
        ("ASTModel", {"max_length": 36, "num_mel_bins": 36}, (2, 36, 36), 2),
        ("ASTModel", {"max_length": 36, "num_mel_bins": 36, "attention_probs_dropout_prob": 0.1}, (2, 36, 36), 0),
        ("ASTModel", {"max_length": 36, "num_mel_bins": 36, "hidden_act": "gelu_new"}, (2, 36, 36), 0),
    ],
)
def test_other_hugging_face_models(name, config, shape, blocks):
    values = torch.randn(shape)
    assert_unchanged(from_transformers(name, **config), lambda each: each(values)[0], blocks)


def test_attention_maps_head_masks_and_pruned_heads_stay_right():
    model = from_transformers("ASTModel", max_length=36, num_mel_bins=36, attn_implementation="eager")
    values = torch.randn(2, 36, 36)
    fast = assert_unchanged(model, lambda each: each(values, output_attentions=True).attentions[1], 0)
    if hasattr(model, "prune_heads"):  # transformers 4
        assert_unchanged(model, lambda each: each(values, head_mask=torch.tensor([1.0, 0.0]))[0], 0, fast)
        for each in (model, fast):
            each.prune_heads({0: [1]})
        assert_unchanged(model, lambda each: each(values)[0], 2, fast)


@pytest.mark.parametrize(
    ("options", "blocks"),
    [({}, 2), ({"init_values": 0.1, "drop_path_rate": 0.5, "qkv_bias": False}, 2), ({"qk_norm": True}, 0)],
    ids=["plain", "layer scale and stochastic depth", "normed queries"],
)
def test_timms_vit(options, blocks):
    timm = pytest.importorskip("timm", reason="timm is not installed")
    model = timm.create_model("vit_tiny_patch16_224", img_size=48, embed_dim=64, depth=2, num_heads=2, **options)
    images = torch.randn(4, 3, 48, 48)
    assert_unchanged(stirred(model), lambda each: each(images), blocks)


def test_the_real_imagenet_mae(imagenet_mae):
    transformers = pytest.importorskip("transformers", reason="transformers is not installed")
    model, images = transformers.ViTMAEForPreTraining.from_pretrained(imagenet_mae), torch.randn(1, 3, 224, 224)
    assert_unchanged(model, lambda each: each(images).loss, 20, tolerance=1e-3)


def test_the_yardstick():
    video, mel, valid = torch.randn(2, 1, 3, 224, 224), torch.randn(2, 1, 32, 128), torch.rand(2, 16) < 0.7
    assert_unchanged(random_yardstick(), lambda each: each(video, -video, mel, valid, torch.ones(2)), 8)


@pytest.fixture(scope="module")
def pair():
    block = stirred(AuthorsBlock()).to(DEVICE)
    return block, accelerate(copy.deepcopy(block))


@pytest.mark.parametrize("backend", ["auto", "kernel", "library"])
@settings(max_examples=5)
@given(st.sampled_from([17, 1, 33]), st.sampled_from([torch.bool, torch.float32, torch.int64]), seeds)
def test_the_authors_block_with_any_holes(pair, backend, length, dtype, seed):
    torch.manual_seed(seed)
    x, mask = torch.randn(2, length, 64).to(DEVICE), torch.rand(2, length) < torch.tensor([[0.1], [0.9]])
    mask[:, seed % length] = True

    def call(block):
        with torch.autocast(DEVICE.type, torch.float16, enabled=HAS_GPU):
            return block(x, mask.to(DEVICE, dtype))

    with use_backend(backend):
        assert_unchanged(pair[0], call, 1, pair[1], tolerance=1e-2 if HAS_GPU else 1e-4)


@pytest.mark.parametrize("whole", [False, True], ids=["autocast", "bf16 weights"])
def test_precision_is_the_users(whole):
    exact = stirred(AuthorsBlock()).double()
    dtype = torch.bfloat16 if whole else torch.float32
    block = copy.deepcopy(exact).to(dtype)
    with torch.autocast("cpu", torch.bfloat16, enabled=not whole):
        theirs, ours = block(X.to(dtype), HOLES), accelerate(block)(X.to(dtype), HOLES)
    assert ours.dtype == theirs.dtype
    assert (ours - exact(X.double(), HOLES)).norm() < 1.2 * (theirs - exact(X.double(), HOLES)).norm()


def test_a_mask_that_is_changed_in_place_is_read_again():
    block, mask = stirred(AuthorsBlock()), HOLES.clone()
    fast = assert_unchanged(block, lambda each: each(X, mask), 1)
    mask[:, :9] = True
    assert_unchanged(block, lambda each: each(x=X, mask=mask), 1, fast)


def test_torch_compile_makes_one_graph():
    model = tvlt()
    compiled = torch.compile(accelerate(copy.deepcopy(model)).encoder, fullgraph=True, backend="aot_eager")
    mask = model.get_extended_attention_mask(HOLES, HOLES.shape)
    results = (
        outcome(each, lambda encoder: encoder(X, mask, return_dict=False)[0]) for each in (compiled, model.encoder)
    )
    torch.testing.assert_close(*(list(each.values()) for each in results), atol=1e-4, rtol=1e-4)
    with pytest.raises(RuntimeError, match="the mask does more than hide keys"):
        compiled(X, mask.clamp(min=-1), return_dict=False)
    assert_unchanged(model.encoder, lambda each: each(X, mask.clamp(min=-1))[0], 0)


def test_distributed_data_parallel(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        block = stirred(AuthorsBlock())
        fast = nn.parallel.DistributedDataParallel(accelerate(copy.deepcopy(block)))
        for _ in range(2):  # DDP complains on the second step about a parameter that the first did not reach
            assert_unchanged(nn.parallel.DistributedDataParallel(block), lambda each: each(X, HOLES), 1, fast)
    finally:
        torch.distributed.destroy_process_group()


class PostNorm(AuthorsBlock):
    def forward(self, x, mask=None):
        x = self.norm1(x + self.attn(x, mask))
        return self.norm2(x + self.mlp(x))


class InvertedMask(AuthorsBlock):
    def forward(self, x, mask=None):
        return super().forward(x, None if mask is None else ~mask)


def test_blocks_with_the_same_names_and_other_maths_keep_their_code(caplog):
    rescaled = AuthorsBlock()
    rescaled.attn.scale = 1.0
    model = accelerate(nn.Sequential(PostNorm(), rescaled, AuthorsBlock()))
    assert accelerated_modules(model) == ["2"]
    assert "0 (PostNorm) and its like keep their own code" in caplog.text
    assert_unchanged(stirred(InvertedMask()), lambda each: each(X, HOLES), 0)
    assert accelerated_modules(accelerate(nn.Linear(2, 2))) == []
    assert "Linear has no transformer block" in caplog.text


@pytest.mark.parametrize(
    "change",
    [
        lambda block: block.attn.register_forward_hook(lambda _module, _inputs, out: 2 * out),
        lambda block: setattr(block.attn, "qkv", nn.Sequential(block.attn.qkv, nn.Tanh())),
        lambda block: setattr(block.attn.attn_drop, "p", 0.5),
    ],
    ids=["hook", "adapter", "dropout"],
)
def test_later_changes_to_a_block_are_honoured(change):
    block = stirred(AuthorsBlock())
    fast = accelerate(copy.deepcopy(block))
    change(block), change(fast)
    assert_unchanged(block, lambda each: each(X, HOLES), 0, fast)


def test_attention_dropout_is_theirs_in_training_only():
    block = stirred(AuthorsBlock(dropout=0.1))
    fast = assert_unchanged(block, lambda each: each(X), 0)
    assert_unchanged(block.eval(), lambda each: each(X), 1, fast.eval())


def test_accelerating_changes_nothing_else_and_survives_copying():
    block = stirred(AuthorsBlock())
    fast = copy.deepcopy(block)
    parameters, state = list(fast.parameters()), torch.get_rng_state()
    with torch.inference_mode():
        assert accelerate(accelerate(fast)) is fast
    assert torch.equal(torch.get_rng_state(), state)
    assert all(a is b for a, b in zip(fast.parameters(), parameters, strict=True))
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert_unchanged(block, lambda each: each(X, HOLES), 1, twin)


@pytest.mark.parametrize("options", [{}, {"spectrogram_length": 20}, {"patch_size": (2, 128)}], ids=str)
def test_audio_features_are_the_feature_extractors(options):
    transformers = pytest.importorskip("transformers", reason="transformers is not installed")
    if not hasattr(transformers, "TvltFeatureExtractor"):
        pytest.skip("transformers 5 has no TVLT")
    waveforms, lengths = 0.1 * torch.randn(3, 30_000) + 0.05, [18_000, 8192, 600]
    clips = [row[:length].numpy() for row, length in zip(waveforms, lengths, strict=True)]
    expected = dict(transformers.TvltFeatureExtractor(**options)(clips, "pt", sampling_rate=44_100))
    got = hugging_face_audio_features(waveforms.to(DEVICE), lengths, **options)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0, check_device=False)
