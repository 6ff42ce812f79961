"""Training from Python."""

import dataclasses
import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import tvlt_fast
from tests.train.support import QUICK, cli, finish, losses, metrics, start, train_arguments
from tvlt_fast import Tvlt, TvltError
from tvlt_fast.models.catalogue import MODELS
from tvlt_fast.tasks import TASKS, Objective, Task, TaskSpec
from tvlt_fast.tasks.inputs import classifier_logits

FIELDS = QUICK | {"workers": 0}
CLIP_FIELDS = {name: FIELDS[name] for name in ("num_frames", "window_samples", "batch", "device", "workers")}
COLOURS = ["blue", "green", "red", "yellow"]


@pytest.fixture(autouse=True)
def _own_registry():
    before = dict(TASKS), dict(MODELS)
    yield
    for registry, entries in zip((TASKS, MODELS), before, strict=True):
        registry.clear()
        registry.update(entries)


def small_classifier(seed=0):
    torch.manual_seed(seed)
    return Tvlt.untrained(COLOURS, width=32, depth=1, heads=1, decoder_depth=0)


def test_it_gives_the_commands_run_and_leaves_the_process_as_it_was(clips, tmp_path):
    def process_state():
        handlers = [signal.getsignal(number) for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM)]
        return handlers, torch.get_num_threads(), torch.get_rng_state().tolist()

    before = process_state()
    outcome = tvlt_fast.train("pretrain-tiny", data=clips, out=tmp_path / "python", steps=2, **FIELDS | {"workers": 1})
    assert process_state() == before
    assert (outcome.step, outcome.metrics) == (2, metrics(outcome.run)[-1])
    cli(*train_arguments(clips, tmp_path / "command", steps=2))
    assert losses(tmp_path / "python") == losses(tmp_path / "command")


def test_numbers_from_numpy_are_fields(clips, tmp_path):
    outcome = tvlt_fast.train(
        "pretrain-tiny", clips, tmp_path, steps=np.int64(1), learning_rate=np.float32(0.5), **FIELDS
    )
    assert (outcome.step, outcome.metrics["learning_rate"]) == (1, 0.5)


def test_a_model_object_is_neither_given_damaged_weights_nor_trained_in_half_precision(clips, tmp_path, caplog):
    def train(model):
        tvlt_fast.train("classify-tiny", clips, tmp_path, model=model, steps=1, **CLIP_FIELDS)

    with pytest.raises(TvltError, match=r"call model\.float"):
        train(small_classifier().bfloat16())
    with caplog.at_level("INFO", "tvlt_fast"):
        train(small_classifier())
    assert "4 labels: blue, green, red, yellow" in caplog.text
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-64] + bytes(range(64)))
    with pytest.raises(TvltError, match="is damaged"):
        train(small_classifier())


def test_ctrl_c_saves_and_then_interrupts_the_program(clips, tmp_path, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    with pytest.raises(KeyboardInterrupt):
        tvlt_fast.train(
            "pretrain-tiny", clips, tmp_path, report=lambda _: os.kill(os.getpid(), signal.SIGINT), **FIELDS
        )
    assert (tmp_path / "checkpoints" / "step-0000001").is_dir()


def test_a_model_object_is_trained_in_place_and_resumes(clips, tmp_path):
    options = CLIP_FIELDS | {"steps": 4, "save_every": 2, "freeze_encoder": True}
    (tmp_path / "recipe.toml").write_text('base = "classify"\n')
    whole = small_classifier()
    tvlt_fast.train(tmp_path / "recipe.toml", clips, tmp_path / "whole", model=whole, **options)
    torch.testing.assert_close(whole.state_dict(), Tvlt.from_pretrained(tmp_path / "whole").state_dict())
    assert all(param.grad is None and param.requires_grad for param in whole.parameters())
    assert tvlt_fast.evaluate(whole, clips, workers=0).scored == 8

    with pytest.raises(ZeroDivisionError):
        tvlt_fast.train(
            "classify", clips, tmp_path / "cut", model=small_classifier(), report=lambda _: 1 / 0, **options
        )
    for seed in (1, 2):  # the second time it has finished
        resumed = small_classifier(seed)
        tvlt_fast.train("classify", clips, tmp_path / "cut", model=resumed, **options)
        torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)
    with pytest.raises(TvltError, match="width cannot be given with a model object"):
        tvlt_fast.train("classify", clips, tmp_path / "other", model=whole, width=8)


@dataclasses.dataclass(frozen=True)
class TargetSettings(tvlt_fast.Settings):
    target: float = tvlt_fast.setting(1.0, "what the output should be")


class Constant(Objective):
    def __init__(self, model, target):
        self.model = model
        self.target = target
        self.loss_weights = {"distance": 1.0}

    def losses(self, batch, ranks):
        return {"distance": (classifier_logits(self.model, batch) - self.target).square().sum()}


def test_a_task_of_ones_own_trains_with_its_own_fields(clips, tmp_path):
    def build(model, settings, _clips):
        return Task(model, [Constant(model, settings.target)])

    tvlt_fast.register_task("constant", TaskSpec(build, TargetSettings))
    outcome = tvlt_fast.train(
        "classify-tiny", clips, tmp_path, task="constant", target=3, outputs=1, steps=12, **FIELDS
    )
    assert metrics(tmp_path)[0]["distance"] == pytest.approx(9, rel=0.2)
    assert outcome.metrics["validation_distance"] < 6
    assert tvlt_fast.evaluate(tmp_path, clips, workers=0).metrics["distance"] < 6
    with pytest.raises(TvltError, match="own tasks"):
        tvlt_fast.register_task("classify", TaskSpec(build))


@dataclasses.dataclass(frozen=True)
class MeanColourConfig(tvlt_fast.Settings):
    outputs: int = tvlt_fast.setting(0, "the classifier's outputs")


class MeanColour(tvlt_fast.Model):
    name = "mean-colour"
    config_class = MeanColourConfig

    def __init__(self, config):
        super().__init__()
        self.config = config
        self.classifier = torch.nn.Linear(3, config.outputs)

    def check_fits(self, clips):
        pass

    def embed(self, video, mel, mel_lengths, frame_counts):
        return video.float().mean((1, 3, 4)) / 64 - 1


def test_a_model_of_ones_own_trains_and_is_scored(clips, tmp_path):
    tvlt_fast.register_model(MeanColour)
    tvlt_fast.train("classify-tiny", clips, tmp_path, model="mean-colour", steps=12, learning_rate=0.3, **CLIP_FIELDS)
    assert tvlt_fast.evaluate(tmp_path, clips, workers=0).metrics["top1"] == 1


IN_A_GROUP = """
import sys, torch, torch.distributed as dist, tvlt_fast

clips, out, fields = sys.argv[1], sys.argv[2], eval(sys.argv[3])
tvlt_fast.train("classify-tiny", clips, f"{out}/first", steps=1, **fields)  # twice with a group of its own making
tvlt_fast.evaluate(f"{out}/first", clips, workers=0)

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = tvlt_fast.Tvlt.untrained(["blue", "green", "red", "yellow"], width=32, depth=1, heads=1, decoder_depth=0)
tvlt_fast.train("classify", clips, f"{out}/second", model=model, steps=2, **fields)
tokens = [torch.empty_like(model.cls_token) for _ in range(2)]
dist.all_gather(tokens, model.cls_token.detach())
assert torch.equal(*tokens)
dist.destroy_process_group()
"""


def test_ranks_start_from_the_same_weights_inside_the_callers_process_group(clips, tmp_path):
    script = tmp_path / "in_a_group.py"
    script.write_text(IN_A_GROUP)
    finish(start([clips, tmp_path, CLIP_FIELDS], ranks=2, program=[script]))
    assert json.loads((tmp_path / "second" / "state.json").read_text())["step"] == 2


def test_help_shows_a_recipes_own_fields_in_groups():
    said = " ".join(cli("train", "--steps", 3, "classify", "--help").stdout.split())
    assert all(part in said for part in ("Optimizer:", "Task (classify):", "--label-smoothing", "at most 256"))
    assert "--video-mask-ratio" not in said
    assert "--video-mask-ratio" in cli("train", "pretrain", "--help").stdout
    assert "--steps" not in cli("train", "--help").stdout


def test_the_example_of_a_plain_loop_lowers_the_loss(clips, tmp_path):
    example = Path(__file__).parents[2] / "examples" / "training_loop.py"
    out, _ = finish(start([tmp_path, "--data", clips, "--epochs", 3, "--workers", 1], program=[example]))
    by_epoch = [float(line.split()[-1]) for line in out.splitlines()]
    assert by_epoch[-1] < 0.95 * by_epoch[0]
    assert Tvlt.from_pretrained(tmp_path).config.width == 64


def test_a_model_with_lora_adapters_trains_only_those(clips, tmp_path):
    peft = pytest.importorskip("peft", reason="peft is not installed")
    model = peft.get_peft_model(small_classifier(), peft.LoraConfig(r=2, target_modules=["qkv", "up"]))
    before = {name: param.detach().clone() for name, param in model.named_parameters()}
    outcome = tvlt_fast.train("classify", clips, tmp_path, model=model, steps=3, **CLIP_FIELDS)
    moved = {name for name, param in model.named_parameters() if not torch.equal(param, before[name])}
    assert moved == {name for name in before if "lora_" in name}
    assert tvlt_fast.evaluate(model, clips, workers=0).metrics["loss"] == pytest.approx(
        outcome.metrics["validation_loss"]
    )
    with pytest.raises(TvltError):  # and never the weights without their adapters
        Tvlt.from_pretrained(tmp_path)
