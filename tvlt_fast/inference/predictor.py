"""One clip at a time, from frames and waveform to logits, with every launch replayed from a CUDA graph."""

import contextlib
import copy
import dataclasses
import functools
import math
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import tvlt_kernels as ops
from tvlt_kernels import check_tensor

from ..batch import ClipSettings
from ..models.int8 import has_fast_bf16
from ..models.tvlt import Tvlt
from ..models.tvlt.plan import Output
from ..models.weights import storage
from .speed import apply_speed_options, quantize_blocks

BUCKET = 128  # Mel frames. A graph serves every length up to a multiple of this, so it wastes at most 64 tokens.
FLOAT32_HEADS = "matching_head.", "ranking_head.", "classifier."
NO_FRAMES = torch.zeros(0, 3, 0, 0, dtype=torch.uint8)
NO_SOUND = torch.zeros(0)

# A process may capture only one graph at a time, and graphs share their buffers and cuBLAS's workspace. So all
# Predictors queue their work under one lock, and on one stream for each GPU.
_lock = threading.Lock()


@dataclasses.dataclass
class _Slot:
    """The inputs and output of one graph, which stay where they are."""

    frames: Tensor
    waveform: Tensor
    samples: Tensor
    graph: torch.cuda.CUDAGraph | None = None
    output: Tensor | None = None


class Predictor:
    """Runs a TVLT on one clip at a time. It copies the model as it is now, and any thread may call it.

    `output` is "match", "classify" or "embed"; by default "classify" if the model has a classifier, and else "match".
    On a GPU of sm_80 or later it computes in bf16, and the first call for each size captures a graph.
    `precision` "int8", `merge_threshold`, and `fast` for both, trade a little accuracy for speed; see docs/cpu.md.
    """

    def __init__(
        self,
        model: Tvlt,
        output: Output | None = None,
        *,
        precision: str = "auto",
        merge_threshold: float | None = None,
        fast: bool = False,
    ) -> None:
        if precision not in ("auto", "int8"):
            raise ValueError(f"precision must be auto or int8, not {precision!r}")
        model, _others = apply_speed_options(model, {"merge_threshold": merge_threshold, "fast": fast})
        output = output or ("match" if model.classifier is None else "classify")
        offered = ("match", "embed") if model.classifier is None else ("match", "classify", "embed")
        if output not in offered:
            raise ValueError(f"this model's output must be one of {', '.join(offered)}, not {output!r}")
        if model.reads_text:
            raise ValueError("a Predictor takes sound, and this model reads text")
        storage.check_finite(dict(model.named_parameters()), "this model")
        self.device = model.cls_token.device
        self._output = output
        self._model = copy.deepcopy(model, {id(model.decoder): None})
        self._model.eval().requires_grad_(False)
        self._clips = ClipSettings(**model.clip_fields) if model.clip_fields else None
        self._half = self.device.type == "cuda" and torch.cuda.get_device_capability(self.device) >= (8, 0)
        self._slots: dict[tuple[int, ...], _Slot] = {}
        self._pool = None
        self._bf16 = self._half
        if precision == "int8" or fast:
            self._bf16 |= self.device.type == "cpu" and has_fast_bf16()
            for block in quantize_blocks(self._model, self.device):
                del block.qkv, block.projection, block.up, block.down  # their floats are most of the memory
        # A graph would need a static plan, which cannot merge patches for separate encoders.
        self._captures = self._half and not (model.config.merge_threshold and model.config.separate_encoders)
        if self._half:
            self._pool = torch.cuda.graph_pool_handle()
            _cast_weights(self._model)
            torch.cuda.current_stream(self.device).synchronize()  # they are read on another stream

    @torch.no_grad()
    def __call__(self, frames: Tensor | None, waveform: Tensor | None = None) -> Tensor:
        """Turn a clip's uint8 [frames, 3, height, width] and its [samples], on any device, into float32 [outputs].

        A trained model reads the clip as `predict` does: only its own modality, no more frames than it was trained
        on, and a long clip window by window, with the outputs averaged by duration.
        """
        frames = NO_FRAMES if frames is None else frames
        waveform = NO_SOUND if waveform is None else waveform
        check_tensor("frames", frames, ("frames", 3, "height", "width"), (torch.uint8,))
        check_tensor("waveform", waveform, ("samples",))
        windows = list(_windows(frames, waveform, self._clips))
        if len(windows) == 1:
            return self._run(*windows[0])
        shares = [self._run(shown, heard) * (len(heard) / len(waveform)) for shown, heard in windows]
        return torch.stack(shares).sum(0)

    def answer(self, frames: Tensor | None, waveform: Tensor | None = None) -> dict[str, Any]:
        """Turn a classifier's logits into its task's answer, such as `label` and each class's `probabilities`."""
        if self._output != "classify":
            raise ValueError(f"only a classifier has answers, and this Predictor's output is {self._output!r}")
        return self._scheme.answer(self(frames, waveform).cpu(), {})

    @functools.cached_property
    def _scheme(self) -> Any:
        from .loading import recipe_for  # a Predictor that only gives logits needs no task

        evaluator: Any = recipe_for(self._model, {}).task_on(self._model).evaluator
        return evaluator.scheme

    def _run(self, frames: Tensor, waveform: Tensor) -> Tensor:
        modality = self._model.modality
        frames = NO_FRAMES if modality == "audio" else frames
        waveform = NO_SOUND if modality == "video" else waveform
        if not len(frames) and not len(waveform):
            wanted = {"both": "frames or sound", "video": "frames", "audio": "sound"}[modality]
            raise ValueError(f"this model needs {wanted}, and the clip has none")
        size = self._clips and (self._clips.frame_height, self._clips.frame_width)
        if len(frames) and size and frames.shape[2:] != size:
            raise ValueError(
                f"this model was trained on frames of {size}, not {tuple(frames.shape[2:])}; use load_clip(size={size})"
            )
        return self._graphed(frames, waveform) if self._captures else self._eager(frames, waveform)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self._bf16, cache_enabled=False)

    def _eager(self, frames: Tensor, waveform: Tensor) -> Tensor:
        with self._autocast():
            mel = ops.log_mel(waveform[None].to(self.device))[0] if len(waveform) else None
            video = frames[None].to(self.device) if len(frames) else None
            plan = self._model.plan(video, mel, output=self._output)
            return self._model(plan=plan).flatten().float()

    def _graphed(self, frames: Tensor, waveform: Tensor) -> Tensor:
        with _lock, _on_shared_stream(self.device) as callers_stream:
            output = self._replay(self._filled_slot(frames, waveform))
            output.record_stream(callers_stream)  # or the next call could reuse its memory while it is being read
        return output

    def _filled_slot(self, frames: Tensor, waveform: Tensor) -> _Slot:
        config = self._model.config
        samples = len(waveform)
        self._model.check_fits(ClipSettings(max(len(frames), 1), max(samples, 1)))
        longest = config.max_audio_steps * config.audio_patch_size[0]
        mel_frames = min(BUCKET * math.ceil(ops.count_mel_frames(samples) / BUCKET), longest)
        size = *frames.shape, mel_frames
        if size not in self._slots:
            with torch.inference_mode(False), torch.device(self.device):
                self._slots[size] = _Slot(
                    frames=torch.zeros(1, *frames.shape, dtype=torch.uint8),
                    waveform=torch.zeros(1, mel_frames * ops.HOP - 1),
                    samples=torch.zeros(1, dtype=torch.int64),
                )
        slot = self._slots[size]
        slot.frames[0].copy_(frames)
        slot.waveform[0, :samples].copy_(waveform)
        slot.samples.fill_(samples)
        return slot

    def _replay(self, slot: _Slot) -> Tensor:
        if slot.graph is None:
            with ops.recorded_choices() as choices:
                output = self._compute(slot)  # the trials and compilation, which cannot be captured
            if choices["attention"].route == "reference":
                return output  # that route reads the lengths back, which a graph cannot
            graph = torch.cuda.CUDAGraph()
            # By default, another thread's allocation or copy would fail the capture.
            with torch.cuda.graph(graph, self._pool, torch.cuda.current_stream(), capture_error_mode="thread_local"):
                slot.output = self._compute(slot)
            slot.graph = graph
        slot.graph.replay()
        assert slot.output is not None
        return slot.output.clone()

    def _compute(self, slot: _Slot) -> Tensor:
        """Compute a slot's output in a way that a graph can hold: no shape depends on the sound's length."""
        with self._autocast():
            mel = ops.log_mel(slot.waveform, slot.samples)[0]
            lengths = ops.count_mel_frames(slot.samples) * (slot.samples > 0)  # type: ignore[arg-type]
            video = slot.frames if slot.frames.numel() else None
            plan = self._model.plan(video, mel, lengths, output=self._output, static=True)
            return self._model(plan=plan).flatten().float()


def _windows(frames: Tensor, waveform: Tensor, clips: ClipSettings | None) -> Iterator[tuple[Tensor, Tensor]]:
    """Cut a clip into the windows of training. Each takes its frames, evenly spaced, from those that are given."""
    if clips is None:
        yield frames, waveform
        return
    samples = max(len(waveform), 1)
    spans: list[tuple[float, float]] = [(0, samples)]
    if samples > clips.window_samples:
        from ..media.segment import consecutive_windows  # which needs the media libraries

        spans = consecutive_windows(0, samples, clips.window_samples)
    count = min(len(frames), clips.num_frames)
    for start, end in spans:
        times = (start + (end - start) * (number + clips.middle_frames / 2) / count for number in range(count))
        places = [int(time * len(frames) / samples + 1e-6) for time in times]
        yield frames if places == list(range(len(frames))) else frames[places], waveform[int(start) : int(end)]


def _cast_weights(model: Tvlt) -> None:
    """Cast the matrices to bf16 once, which autocast would do in every replay."""
    for name, parameter in model.named_parameters():
        is_matrix = name.endswith("weight") and parameter.ndim > 1
        if (is_matrix or name.endswith("qkv.bias")) and not name.startswith(FLOAT32_HEADS):
            parameter.data = parameter.data.bfloat16()


@functools.cache
def _shared_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _on_shared_stream(device: torch.device) -> Iterator[torch.cuda.Stream]:
    """Yields the caller's stream. The work inside runs after what the caller has queued, and before what it will."""
    callers = torch.cuda.current_stream(device)
    shared = _shared_stream(device)
    shared.wait_stream(callers)
    with torch.cuda.device(device), torch.cuda.stream(shared):
        yield callers
    callers.wait_stream(shared)
