"""Each family gives the same outputs and gradients on our ops. CI runs this folder under transformers 4 and 5."""

import copy
import inspect

import pytest
import torch
from huggingface_hub import snapshot_download
from torch import nn

from tests.dropin.support import (
    HOLES,
    IMAGES,
    SPEECH,
    AuthorsBlock,
    X,
    accelerated,
    assert_unchanged,
    from_transformers,
    on_our_ops,
    stirred,
    timm_vit,
    torch_encoder,
    tvlt,
    vit,
    whisper,
)
from tests.kernels.support import DEVICE, HAS_GPU
from tests.models.support import random_yardstick
from tvlt_fast import accelerated_modules, acceleration_report
from tvlt_kernels import use_backend

transformers = pytest.importorskip("transformers", reason="transformers is not installed")

IMAGE = {"image_size": 32, "patch_size": 8}
VIDEO = {"image_size": 32, "num_frames": 4}
SPECTROGRAM = {"max_length": 36, "num_mel_bins": 36}


def tvlt_inputs():
    masks = {"pixel_mask": torch.rand(2, 8) < 0.7, "audio_mask": torch.arange(16) < torch.tensor([[16], [8]])}
    values = {"pixel_values": torch.randn(2, 2, 3, 32, 32), "audio_values": torch.randn(2, 1, 32, 128)}
    return values | {name: mask.float() for name, mask in masks.items()}


def test_hugging_faces_tvlt_for_pretraining():
    model = tvlt("TvltForPreTraining")
    inputs = tvlt_inputs()
    inputs |= {"pixel_values_mixed": -inputs["pixel_values"], "pixel_mask_mixed": inputs["pixel_mask"].flip(0)}
    fast = assert_unchanged(model, lambda model: model(**inputs, labels=torch.tensor([0.0, 1.0])).loss, 6)
    assert accelerated_modules(fast) == ["tvlt.encoder.layer.0", "tvlt.encoder.layer.1", "decoder.decoder_layers.0"]
    assert accelerated_modules(model) == []
    assert list(fast.state_dict()) == list(model.state_dict())
    ours = fast.tvlt.encoder.layer[0]
    theirs = model.tvlt.encoder.layer[0]
    assert isinstance(ours, type(theirs))
    assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)


def test_hugging_faces_tvlt_for_classification_with_gradient_checkpointing():
    model = tvlt("TvltForAudioVisualClassification")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    inputs = tvlt_inputs()
    assert_unchanged(model, lambda model: model(**inputs).logits, 4)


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
    assert_unchanged(tvlt(), lambda model: model(**inputs).last_hidden_state, blocks)


@pytest.mark.parametrize(
    ("name", "config", "shape", "blocks"),
    [
        ("ViTModel", IMAGE, (2, 3, 32, 32), 2),
        ("ViTModel", IMAGE | {"hidden_act": "relu"}, (2, 3, 32, 32), 2),
        ("ViTModel", IMAGE | {"hidden_act": "silu"}, (2, 3, 32, 32), 0),
        ("ViTModel", IMAGE | {"hidden_act": "gelu_10"}, (2, 3, 32, 32), 0),
        ("ViTMAEForPreTraining", IMAGE, (2, 3, 32, 32), 3),
        ("ViTMAEModel", IMAGE | {"qkv_bias": False, "hidden_dropout_prob": 0.2}, (2, 3, 32, 32), 2),
        ("VideoMAEModel", VIDEO, (2, 4, 3, 32, 32), 2),
        ("VivitModel", VIDEO, (2, 4, 3, 32, 32), 2),
        ("ASTModel", SPECTROGRAM, (2, 36, 36), 2),
        ("ASTModel", SPECTROGRAM | {"attention_probs_dropout_prob": 0.1}, (2, 36, 36), 0),
        ("ASTModel", SPECTROGRAM | {"hidden_act": "gelu_new"}, (2, 36, 36), 2),
        ("CLIPVisionModel", IMAGE, (2, 3, 32, 32), 2),
        ("SiglipVisionModel", IMAGE, (2, 3, 32, 32), 2),
        ("Dinov2Model", IMAGE, (2, 3, 32, 32), 2),
        ("Dinov2Model", IMAGE | {"drop_path_rate": 0.4, "layerscale_value": 0.1}, (4, 3, 32, 32), 2),
        ("Dinov2Model", IMAGE | {"use_swiglu_ffn": True}, (2, 3, 32, 32), 0),
        ("Dinov2WithRegistersModel", IMAGE, (2, 3, 32, 32), 2),
    ],
)
def test_hugging_face_models(name, config, shape, blocks):
    values = torch.randn(shape)
    assert_unchanged(from_transformers(name, **config), lambda model: model(values)[0], blocks)


@pytest.mark.parametrize(("config", "blocks"), [({}, 2), ({"dropout": 0.2}, 2), ({"activation_dropout": 0.2}, 0)])
def test_whispers_encoder_and_not_its_decoder(config, blocks):
    tokens = torch.randint(20, (4, 3))
    fast = assert_unchanged(whisper(**config), lambda model: model(SPEECH, decoder_input_ids=tokens)[0], blocks)
    assert "encoder_attn" in acceleration_report(fast)["decoder.layers.0"]


def test_whisper_still_clamps_in_fp16():
    encoder = whisper().encoder.half().eval()
    with torch.no_grad():
        encoder.layers[1].fc2.bias[0] = torch.inf
    fast = accelerated(encoder)
    with on_our_ops(2):
        got = fast(SPEECH.half())[0]
    assert got.isfinite().all()
    torch.testing.assert_close(got, encoder(SPEECH.half())[0], atol=1e-2, rtol=1e-2)


def test_clips_causal_text_tower_stays_right():
    model = from_transformers("CLIPTextModel", vocab_size=20, bos_token_id=1, eos_token_id=2, pad_token_id=0)
    tokens = torch.randint(20, (3, 21))
    fast = assert_unchanged(model, lambda model: model(tokens)[0], 0)
    assert accelerated_modules(fast) == []


def test_attention_maps_head_masks_and_pruned_heads_stay_right():
    model = vit(attn_implementation="eager")
    fast = assert_unchanged(model, lambda model: model(IMAGES, output_attentions=True).attentions[1], 0)
    if hasattr(model, "prune_heads"):  # transformers 4
        assert_unchanged(model, lambda model: model(IMAGES, head_mask=torch.tensor([1.0, 0.0]))[0], 0, fast)
        model.prune_heads({0: [1]})
        fast.prune_heads({0: [1]})
        assert_unchanged(model, lambda model: model(IMAGES)[0], 2, fast)


@pytest.mark.parametrize("name", ["ViTModel", "SiglipVisionModel"])
def test_asking_for_hidden_states_costs_nothing_then_or_later(name):
    model = vit(name)
    fast = assert_unchanged(model, lambda model: sum(model(IMAGES, output_hidden_states=True).hidden_states), 2)
    assert_unchanged(model, lambda model: model(IMAGES)[0], 2, fast)
    assert len(accelerated_modules(fast)) == 2
    assert_unchanged(model, lambda model: model(IMAGES)[0], 2)  # accelerated after being asked


@pytest.mark.parametrize(
    ("options", "blocks"),
    [({}, 2), ({"init_values": 0.1, "drop_path_rate": 0.5, "qkv_bias": False}, 2), ({"qk_norm": True}, 0)],
    ids=["plain", "layer scale and stochastic depth", "normed queries"],
)
def test_timms_vit(options, blocks):
    assert_unchanged(timm_vit(**options), lambda model: model(IMAGES), blocks)


def test_torchvisions_vit():
    models = pytest.importorskip("torchvision.models", reason="torchvision is not installed")
    assert_unchanged(stirred(models.VisionTransformer(32, 8, 2, 2, 64, 96)), lambda model: model(IMAGES), 2)


@pytest.mark.parametrize("options", [{}, {"activation": "gelu", "bias": False}, {"batch_first": False}], ids=str)
@pytest.mark.parametrize("padding", [None, ~HOLES], ids=["full", "padded"])
def test_torchs_encoder(options, padding):
    x = X if options.get("batch_first", True) else X.transpose(0, 1)
    assert_unchanged(torch_encoder(**options), lambda model: model(x, src_key_padding_mask=padding), 2)


def test_torchs_encoder_keeps_its_code_for_what_is_not_ours():
    causal = nn.Transformer.generate_square_subsequent_mask(21)
    assert_unchanged(torch_encoder(), lambda model: model(X, causal), 0)
    assert_unchanged(torch_encoder(), lambda model: model(X[0]), 0)
    assert_unchanged(stirred(nn.TransformerEncoderLayer(64, 2, 96, 0.0)), lambda model: model(X), 0)  # post-norm
    model = torch_encoder(dropout=0.1)
    fast = assert_unchanged(model, lambda model: model(X), 0)
    assert_unchanged(model.eval(), lambda model: model(X), 2, fast.eval())


def test_the_yardstick():
    video = torch.randn(2, 1, 3, 224, 224)
    mel = torch.randn(2, 1, 32, 128)
    valid = torch.rand(2, 16) < 0.7
    assert_unchanged(random_yardstick(), lambda model: model(video, -video, mel, valid, torch.ones(2)), 8)


def published(name):
    try:
        folder = snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    return transformers.AutoModel.from_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "tower", "shape", "blocks"),
    [
        ("openai/whisper-tiny", "encoder", (1, 80, 3000), 4),
        ("facebook/dinov2-small", "", (1, 3, 224, 224), 12),
        ("google/vit-base-patch16-224", "", (1, 3, 224, 224), 12),
        ("google/siglip-base-patch16-224", "vision_model", (1, 3, 224, 224), 12),
    ],
)
def test_published_weights(name, tower, shape, blocks):
    values = torch.randn(shape)
    assert_unchanged(published(name).get_submodule(tower), lambda model: model(values)[0], blocks, tolerance=1e-3)


def test_the_real_imagenet_mae(imagenet_mae):
    model = transformers.ViTMAEForPreTraining.from_pretrained(imagenet_mae)
    images = torch.randn(1, 3, 224, 224)
    assert_unchanged(model, lambda model: model(images).loss, 20, tolerance=1e-3)


@pytest.mark.parametrize("activation", ["gelu", "gelu_pytorch_tanh", "quick_gelu", "relu"])
def test_each_activation_and_a_layer_scale_on_the_kernels(activation):
    model = from_transformers("Dinov2Model", **IMAGE, hidden_act=activation, num_hidden_layers=1).to(DEVICE)

    def call(model):
        with torch.autocast(DEVICE.type, torch.float16, enabled=HAS_GPU):
            return model(IMAGES[:2].to(DEVICE))[0]

    with use_backend("kernel"):
        assert_unchanged(model, call, 1, tolerance=1e-2 if HAS_GPU else 1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("whole", [False, True], ids=["autocast", "half weights"])
@pytest.mark.parametrize("build", [AuthorsBlock, lambda: timm_vit(init_values=1.0).blocks[0]], ids=["plain", "scaled"])
def test_precision_is_the_users(build, whole, dtype):
    exact = stirred(build()).double()
    block = copy.deepcopy(exact).to(dtype if whole else torch.float32)
    x = X.to(dtype if whole else torch.float32)
    fast = accelerated(block)
    with torch.autocast("cpu", dtype, enabled=not whole), on_our_ops(1):
        theirs = block(x)
        ours = fast(x)
    assert ours.dtype == theirs.dtype
    assert (ours - exact(X.double())).norm() < 1.2 * (theirs - exact(X.double())).norm()


def test_a_tiny_layer_scale_does_not_underflow_in_fp16():
    block = timm_vit(init_values=1.0).blocks[0]
    with torch.no_grad():
        block.ls1.gamma.fill_(1e-7)
        block.ls2.gamma.fill_(1e-7)
    x = 1e-7 * X
    fast = accelerated(block)
    with torch.autocast("cpu", torch.float16), on_our_ops(1):
        ours = fast(x)
    assert (ours - block(x)).norm() < 2e-3 * (block(x) - x).norm()
