"""One clip at a time, from frames and waveform to logits, with every launch replayed from a CUDA graph."""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import tvlt_kernels as ops
from tvlt_kernels import check_tensor

from ..batch import ClipSettings
from ..models.patches import FRAME_SIZE
from ..models.tvlt import Tvlt

BUCKET = 128  # Mel frames. A graph serves every length up to a multiple of this, so it wastes at most 64 tokens.


@dataclasses.dataclass
class _Slot:
    """The inputs and output of one graph, which stay where they are."""

    frames: Tensor
    waveform: Tensor
    samples: Tensor
    graph: torch.cuda.CUDAGraph | None = None
    output: Tensor | None = None


class Predictor:
    """`output` is "match", "classify" or "embed". It copies the model as it is now, and serves one thread.

    On a GPU of sm_80 or later it computes in bf16, and the first call for each size captures a graph.
    """

    def __init__(self, model: Tvlt, output: str = "match") -> None:
        heads = {"match": model.match_head, "classify": model.classifier, "embed": torch.nn.Identity()}
        if heads.get(output) is None:
            offered = ", ".join(name for name, head in heads.items() if head is not None)
            raise ValueError(f"this model's output must be one of {offered}, not {output!r}")
        if model.reads_text:
            raise ValueError("a Predictor takes sound, and this model reads text")
        self.device = model.cls_token.device
        self._output: Any = output
        self._model = copy.deepcopy(model, {id(model.decoder): None})
        self._model.eval().requires_grad_(False)
        self._half = self.device.type == "cuda" and torch.cuda.get_device_capability(self.device) >= (8, 0)
        self._slots: dict[tuple[int, int], _Slot] = {}
        self._pool = torch.cuda.graph_pool_handle() if self._half else None
        for name, parameter in self._model.named_parameters():
            is_cast = name.endswith("qkv.bias") or (name.endswith("weight") and parameter.ndim > 1)
            if self._half and is_cast and not name.startswith(("matching_head.", "ranking_head.")):  # those stay exact
                parameter.data = parameter.data.bfloat16()  # once, instead of by autocast in every replay

    @torch.no_grad()
    def __call__(self, frames: Tensor, waveform: Tensor | None) -> Tensor:
        """From a clip's uint8 [frames, 3, 224, 224] and [samples] or None, on any device, to float32 [outputs]."""
        check_tensor("frames", frames, ("frames", 3, FRAME_SIZE, FRAME_SIZE), (torch.uint8,))
        waveform = torch.zeros(0) if waveform is None else waveform
        check_tensor("waveform", waveform, ("samples",))
        if self._half:
            with torch.cuda.device(self.device):
                return self._replay(self._filled_slot(frames, waveform))
        with self._autocast():
            mel, lengths = ops.log_mel(waveform[None].to(self.device))
            plan = self._model.plan(
                frames[None].to(self.device), mel, lengths * (len(waveform) > 0), output=self._output
            )
            return self._model(plan=plan).flatten().float()

    @contextlib.contextmanager
    def _autocast(self) -> Iterator[None]:
        with torch.autocast(self.device.type, torch.bfloat16, self._half, cache_enabled=False):
            yield

    def _filled_slot(self, frames: Tensor, waveform: Tensor) -> _Slot:
        config, samples = self._model.config, len(waveform)
        self._model.check_fits(ClipSettings(len(frames), max(samples, 1)))
        longest = config.max_audio_steps * config.audio_patch_size[0]
        size = len(frames), min(BUCKET * math.ceil(ops.count_mel_frames(samples) / BUCKET), longest)
        if size not in self._slots:
            with torch.inference_mode(False), torch.device(self.device):
                empty = torch.zeros(1, *frames.shape, dtype=torch.uint8), torch.zeros(1, size[1] * ops.HOP - 1)
                self._slots[size] = _Slot(*empty, torch.zeros(1, dtype=torch.int64))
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
            with torch.cuda.graph(graph, self._pool, torch.cuda.Stream()):
                slot.output = self._compute(slot)
            slot.graph = graph
        slot.graph.replay()
        return slot.output.clone()  # type: ignore[union-attr]

    def _compute(self, slot: _Slot) -> Tensor:
        """No shape depends on the length."""
        with self._autocast():
            mel = ops.log_mel(slot.waveform, slot.samples)[0]
            lengths = ops.count_mel_frames(slot.samples) * (slot.samples > 0)  # type: ignore[arg-type]
            plan = self._model.plan(slot.frames, mel, lengths, output=self._output, static=True)
            return self._model(plan=plan).flatten().float()
