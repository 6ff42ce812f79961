"""TVLT as one ONNX graph, from frames and waveforms to the answer. docs/shipping.md describes its inputs."""

import copy
import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

import tvlt_kernels as ops

from ...batch import ClipSettings
from ...errors import TvltError, WeightsError
from ..packing import StackPlan
from ..tvlt import Tvlt, TvltConfig, inputs
from ..tvlt.plan import StaticPlanner
from . import storage

OPSET = 20  # the first with GELU
MAX_BYTES = 2**31  # of a Protocol Buffers message
TOLERANCE = 2e-3  # between ONNX Runtime's logits and the model's, over the largest of them or 1
SIGMOID_TASKS = ("emotion", "vqa")

Feed = dict[str, Tensor]
logger = logging.getLogger("tvlt_fast")


class _MaskingPlanner(StaticPlanner):
    """Leaves each clip's padding in its sequence, with a weight of 0 in attention.

    An exported attention pads all sequences to one length, so padding in a sequence apart would double its cost.
    """

    def __init__(self, config: TvltConfig) -> None:
        super().__init__(config, torch.device("cpu"), padding=False)

    def _stack(self, present: Tensor) -> StackPlan:
        stack = super()._stack(torch.ones_like(present))
        counts = present.sum(1, keepdim=True).clamp(min=1)  # a softmax over nothing would be NaN
        weights = (torch.arange(present.shape[1]) < counts).flatten().float()
        return stack._replace(packing=stack.packing._replace(key_weights=weights))


class _Graph(nn.Module):
    def __init__(self, model: Tvlt) -> None:
        super().__init__()
        self.model = model
        self.activation = _activation_of(model)

    def forward(
        self,
        frames: Tensor | None = None,
        frame_counts: Tensor | None = None,
        waveforms: Tensor | None = None,
        sample_counts: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        config = self.model.config
        video = audio = None
        if frames is not None and frame_counts is not None:
            video = inputs.video_patches(config, frames, frame_counts.clamp(0, frames.shape[1]), static=True)
        if waveforms is not None and sample_counts is not None:
            mel, mel_lengths = _log_mel(waveforms, sample_counts.clamp(0, waveforms.shape[1]))
            audio = inputs.audio_patches(config, mel, mel_lengths, static=True)
        if self.model.classifier is None:
            logits = self.model(plan=_MaskingPlanner(config).summary("match", audio, video))[:, None]
        else:
            logits = self.model(plan=_MaskingPlanner(config).summary("classify", audio, video))
        if self.activation == "none":
            return (logits,)
        return logits, logits.softmax(1) if self.activation == "softmax" else logits.sigmoid()


def _log_mel(waveforms: Tensor, sample_counts: Tensor) -> tuple[Tensor, Tensor]:
    """A clip with no samples gets no Mel frames, as in training."""
    mel, lengths = ops.log_mel(waveforms, sample_counts)
    return mel, lengths * (sample_counts > 0)


def _activation_of(model: Tvlt) -> str:
    """Name what turns the logits into probabilities: nothing for a regression, or for a task that is not known."""
    task = model.recipe.get("task", "classify" if model.labels else None)
    if model.classifier is None or model.recipe.get("multi_label") or task in SIGMOID_TASKS:
        return "sigmoid"
    return "softmax" if task == "classify" else "none"


def to_onnx(model: Tvlt) -> bytes:
    """Return the graph, once ONNX Runtime has given the model's own logits with it."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # an export sends nothing anywhere; read on import
    try:
        import onnxruntime
        import onnxscript  # noqa: F401 (torch's exporter needs it)
    except ImportError as error:
        raise TvltError(f"the onnx format needs {error.name}: pip install -e '.[onnx]'") from error
    _check_exportable(model)
    model = copy.deepcopy(model, {id(model.decoder): None})
    graph = _Graph(model).to("cpu", torch.float32).eval().requires_grad_(False)
    clips = ClipSettings(**model.clip_fields)
    # The model runs first, as the log-Mel's tables cannot be made while it is being traced.
    trials = [(feed, _own_logits(model, feed)) for feed in _trial_feeds(model, clips)]
    serialized = _traced(graph, clips)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(serialized, options, providers=["CPUExecutionProvider"])
    largest = 0.0
    for feed, expected in trials:
        (logits,) = session.run(["logits"], {name: tensor.numpy() for name, tensor in feed.items()})
        difference = (torch.from_numpy(logits) - expected).abs().max().item()
        if not difference <= TOLERANCE * max(expected.abs().max().item(), 1):
            raise WeightsError(f"ONNX Runtime's logits differ from the model's by {difference:.2g}; nothing is written")
        largest = max(largest, difference)
    logger.info("ONNX Runtime gives the model's logits to within %.1e", largest)
    return serialized


def _check_exportable(model: Tvlt) -> None:
    if model.reads_text:
        raise WeightsError("the onnx format takes frames and sound, and this model reads text")
    if model.config.merge_threshold:
        raise WeightsError("the onnx format cannot merge patches; export from_pretrained(weights, merge_threshold=0)")
    weights = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith("decoder.")}
    if (size := 4 * sum(tensor.numel() for tensor in weights.values())) >= MAX_BYTES:
        raise WeightsError(f"one ONNX file holds 2 GiB, and this model has {size / 2**30:.1f}")
    storage.check_finite(weights, "this model")


def _traced(graph: _Graph, clips: ClipSettings) -> bytes:
    # Tracing takes a size of 1 for a constant, so the example has several clips, frames and patches of sound.
    example = _noise(graph.model, clips, [2, 2], [40 * ops.HOP] * 2)
    axes = {
        "frames": {0: "clips", 1: "frames"},
        "frame_counts": {0: "clips"},
        "waveforms": {0: "clips", 1: "samples"},
        "sample_counts": {0: "clips"},
    }
    with _quiet_exporter():
        program = torch.onnx.export(
            graph,
            kwargs=example,
            dynamic_shapes={name: axes[name] for name in example},
            output_names=["logits"] if graph.activation == "none" else ["logits", "probabilities"],
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.metadata_props.update(_metadata(graph, clips))
    return program.model_proto.SerializeToString()


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Hide torch's remarks on its own exporter, which a user can do nothing about. The check finds what matters."""
    exporter_logger = logging.getLogger("torch.onnx")
    level = exporter_logger.level
    exporter_logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        exporter_logger.setLevel(level)


def _metadata(graph: _Graph, clips: ClipSettings) -> dict[str, str]:
    model = graph.model
    values: dict[str, Any] = {
        "labels": ["match"] if model.classifier is None else list(model.labels),
        "recipe": vars(clips) | storage.without_paths(model.recipe),
    }
    return {name: json.dumps(value) for name, value in values.items()} | {"activation": graph.activation}


def _trial_feeds(model: Tvlt, clips: ClipSettings) -> list[Feed]:
    """Make one whole clip, and then three short ones that differ, at sizes other than those that were traced."""
    frames = min(clips.num_frames, model.config.max_frames)
    most_mel_frames = model.config.max_audio_steps * model.config.audio_patch_size[0]
    samples = min(clips.window_samples, most_mel_frames * ops.HOP - 1)
    few = min(frames, 3)
    least = 0 if model.modality == "both" else 1  # a clip needs one of its modalities
    return [
        _noise(model, clips, [frames], [samples]),
        _noise(model, clips, [1, few, least], [min(samples, 30_000), least, min(samples, 700)]),
    ]


def _noise(model: Tvlt, clips: ClipSettings, frame_counts: list[int], sample_counts: list[int]) -> Feed:
    """Make the inputs that the model reads. The frames change little, so that any `motion_gain` has its effect."""
    generator = torch.Generator().manual_seed(0)
    feed = {}
    if model.modality != "audio":
        shape = len(frame_counts), max(frame_counts), 3, clips.frame_height, clips.frame_width
        still = torch.randint(240, (shape[0], 1, *shape[2:]), generator=generator, dtype=torch.uint8)
        feed["frames"] = still + torch.randint(16, shape, generator=generator, dtype=torch.uint8)
        feed["frame_counts"] = torch.tensor(frame_counts)
    if model.modality != "video":
        feed["waveforms"] = 0.1 * torch.randn(len(sample_counts), max(sample_counts), generator=generator)
        feed["sample_counts"] = torch.tensor(sample_counts)
    return feed


def _own_logits(model: Tvlt, feed: Feed) -> Tensor:
    """Run the model as everything else does, on packed tokens."""
    mel, mel_lengths = _log_mel(feed["waveforms"], feed["sample_counts"]) if "waveforms" in feed else (None, None)
    logits: Any = model(feed.get("frames"), mel, mel_lengths, feed.get("frame_counts"))
    return logits.view(len(logits), -1)
