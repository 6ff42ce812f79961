"""Under the tools that people train with."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from tests.dropin.support import (
    HOLES,
    IMAGES,
    SPEECH,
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
    vit,
    whisper,
)
from tests.models.support import call_on_two_ranks
from tvlt_fast import accelerate, accelerated_modules, restore


@pytest.fixture
def process_group(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def with_lora(model, **options):
    peft = pytest.importorskip("peft", reason="peft is not installed")
    torch.manual_seed(2)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **options))


@pytest.mark.parametrize("family", ["ViT", "Whisper with LoRA"])
def test_inside_trainer(family, tmp_path):
    transformers = pytest.importorskip("transformers", reason="transformers is not installed")
    pytest.importorskip("accelerate", reason="Trainer needs Hugging Face's accelerate")
    if family == "ViT":
        model = vit("ViTForImageClassification")
        rows = [{"pixel_values": image, "labels": number % 2} for number, image in enumerate(IMAGES)]
    else:
        model = with_lora(whisper("WhisperForConditionalGeneration"), target_modules=["q_proj", "v_proj"])
        rows = [{"input_features": features, "labels": torch.randint(20, (3,))} for features in SPEECH]

    def trained(model):
        steps = {"max_steps": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "remove_unused_columns": False}
        arguments = transformers.TrainingArguments(
            str(tmp_path), optim="sgd", learning_rate=0.1, use_cpu=True, **steps, **quiet
        )
        before = copy.deepcopy(model.state_dict())
        transformers.Trainer(model, arguments, train_dataset=rows).train()
        return {name: weight - before[name] for name, weight in model.state_dict().items()}

    fast = accelerated(model)
    with on_our_ops(8):
        got = trained(fast)
    assert_same(got, trained(model), 1e-3)
    assert len(accelerated_modules(fast)) == 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_transformers_activation_checkpointing(reentrant):
    model = vit()
    fast = accelerated(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    fast.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for block in accelerated_modules(fast):  # so that the probe falls inside a checkpointed call
        fast.get_submodule(block).note = f"reentrant: {reentrant}"
    assert_unchanged(model, lambda model: model(IMAGES)[0], 4, fast)


def test_attention_maps_under_activation_checkpointing():
    model = vit(attn_implementation="eager")
    model.gradient_checkpointing_enable({"use_reentrant": False})

    def call(model):
        out = model(IMAGES, output_attentions=True)
        return out.last_hidden_state + out.attentions[0].square().sum()

    assert_same(outcome(accelerated(model), call), outcome(model, call))


@pytest.mark.parametrize("lora_first", [True, False], ids=["LoRA first", "LoRA after"])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "v_proj"], "lora_dropout": 0.2},
        {"target_modules": ["q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2"], "use_dora": True},
    ],
    ids=["queries and values", "DoRA on all"],
)
def test_lora(lora_first, options):
    base = vit("CLIPVisionModel", patch_size=8)
    model = with_lora(copy.deepcopy(base), **options)
    fast = accelerated(model) if lora_first else with_lora(accelerated(base), **options)

    def call(model):
        return model(pixel_values=IMAGES.clone().requires_grad_())[0]

    assert_unchanged(model, call, 2, fast)
    assert len(accelerated_modules(fast)) == 2
    with model.disable_adapter(), fast.disable_adapter():
        assert_unchanged(model, call, 2, fast)
    assert_unchanged(model.merge_and_unload(), call, 2, fast.merge_and_unload())


def test_lora_with_a_layer_scale_and_straight_into_torch_compile():
    options = {"target_modules": ["qkv", "fc2"]}
    base = timm_vit(init_values=0.5)
    model = with_lora(copy.deepcopy(base), **options)
    fast = with_lora(accelerated(base), **options)
    fast.compile(fullgraph=True, backend="aot_eager")
    assert_same(outcome(fast, lambda model: model(IMAGES)), outcome(model, lambda model: model(IMAGES)))
    assert len(accelerated_modules(fast)) == 2


def test_lora_on_a_block_that_may_read_its_layers_weights_itself():
    model = from_transformers("VideoMAEModel", image_size=32, num_frames=4)
    model = with_lora(model, target_modules=["query", "dense"])
    video = torch.randn(2, 4, 3, 32, 32)

    def call(model):
        return model(pixel_values=video)[0]

    assert_same(outcome(accelerated(model), call), outcome(model, call))


def test_distributed_data_parallel(process_group):
    block = stirred(AuthorsBlock())
    fast = nn.parallel.DistributedDataParallel(accelerated(block))
    for _ in range(2):  # DDP complains on the second step about a parameter that the first did not reach
        assert_unchanged(nn.parallel.DistributedDataParallel(block), lambda model: model(X, HOLES), 1, fast)


class Stack(nn.Module):
    """Adds to each block's output in place, which FSDP survives only if that is no view."""

    def __init__(self, blocks):
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
            x += 1
        return x


def vit_blocks():
    return [module for module in vit().modules() if type(module).__name__ == "ViTLayer"]


def check_sharding(rank, world_size, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=world_size)
    mesh = init_device_mesh("cpu", (world_size,))

    def shard(stack):
        for module in (*stack.blocks, stack):
            fully_shard(module, mesh=mesh)
        return stack

    def gathered(stack, blocks):
        with on_our_ops(blocks):
            results = outcome(stack, lambda stack: stack(X))
        return {name: value if name == "output" else value.full_tensor() for name, value in results.items()}

    torch.manual_seed(0)
    for model in (stirred(Stack([AuthorsBlock(), AuthorsBlock()])), Stack(vit_blocks())):
        expected = outcome(copy.deepcopy(model), lambda stack: stack(X))
        for fast in (shard(accelerated(model)), accelerate(shard(copy.deepcopy(model)), always=True)):
            assert_same(gathered(fast, 2), expected)
            assert accelerated_modules(fast) == ["blocks.0", "blocks.1"]
            assert_same(gathered(restore(fast), 0), expected)
            assert type(fast.blocks[0]).__bases__ == (FSDPModule, type(model.blocks[0]))
    torch.distributed.destroy_process_group()


def test_fsdp_in_either_order_on_two_processes(tmp_path):
    pytest.importorskip("transformers", reason="transformers is not installed")
    call_on_two_ranks(check_sharding, 2, tmp_path / "group")
