"""The picture of an explanation: heat over the frames and over the spectrogram."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure, SubFigure
from torch import Tensor

import tvlt_kernels as ops
from tvlt_kernels.mel import STYLES, mel_bank

from .explain import Explanation
from .fonts import Lettering
from .pictures import clock, shortened

WIDTH = 12  # inches
SPECTROGRAM_HEIGHT = 3.2
MAX_FRAME_WIDTH = 3
FRAMES_IN_A_ROW = 8
KILOHERTZ_TICKS = (0.5, 1, 2, 4, 8, 16)
HEAT = LinearSegmentedColormap.from_list("heat", [(1, 0.8, 0, 0), (1, 0.5, 0, 0.55), (1, 0, 0, 0.75)])


def draw_explanation(explanation: Explanation) -> Figure:
    """Draw the patches that speak for the label in colour, over grey frames and spectrogram, all on one scale."""
    frames, mel = explanation.frames, explanation.mel
    parts = {"frames": explanation.video_heat, "sound": explanation.audio_heat}
    heats = {name: heat.clamp(min=0).numpy() for name, heat in parts.items() if heat is not None}
    hottest = max(heat.max() for heat in heats.values()) or 1.0
    total = sum(heat.sum() for heat in heats.values()) or 1.0

    heights = [] if frames is None else [_frames_height(frames)]
    heights += [] if mel is None else [SPECTROGRAM_HEIGHT]
    figure = Figure((WIDTH, sum(heights) + 0.5), layout="constrained")
    panels = dict(zip(heats, figure.subfigures(len(heats), squeeze=False, height_ratios=heights)[:, 0], strict=True))
    if frames is not None:
        _draw_frames(panels["frames"], frames, heats["frames"] / hottest)
    if mel is not None:
        _draw_spectrogram(panels["sound"].subplots(), mel, heats["sound"] / hottest, explanation.start)
    if len(panels) > 1:
        for name, panel in panels.items():
            panel.suptitle(f"{name}: {heats[name].sum() / total:.0%} of the heat", fontsize="medium")

    label, file = shortened(explanation.label), shortened(explanation.file)
    lettering = Lettering([label, file])
    probability = explanation.answer.get("probabilities", {}).get(explanation.label)
    title = f"What speaks for “{lettering.shown(label)}”"
    title += "" if probability is None else f" ({probability:.0%})"
    title += f" in {lettering.shown(file)}"
    if explanation.end > explanation.start:  # an image has no time
        title += f", {clock(explanation.start)} to {clock(explanation.end)}"
    figure.suptitle(title, **lettering.style)
    return figure


def _frames_height(frames: Tensor) -> float:
    count, _channels, height, width = frames.shape
    inches = min(WIDTH / min(count, FRAMES_IN_A_ROW), MAX_FRAME_WIDTH)
    return math.ceil(count / FRAMES_IN_A_ROW) * min(inches * height / width, 2 * MAX_FRAME_WIDTH) + 0.3


def _draw_frames(panel: SubFigure, frames: Tensor, heat: np.ndarray) -> None:
    columns = min(len(frames), FRAMES_IN_A_ROW)
    for place, (frame, frame_heat) in enumerate(zip(frames, heat, strict=True), 1):
        axes = panel.add_subplot(math.ceil(len(frames) / columns), columns, place, xticks=[], yticks=[])
        picture = axes.imshow(frame.float().mean(0).numpy(), cmap="gray", vmin=0, vmax=255)
        axes.imshow(frame_heat, cmap=HEAT, vmin=0, vmax=1, extent=picture.get_extent(), interpolation="nearest")


def _draw_spectrogram(axes: Axes, mel: Tensor, heat: np.ndarray, start: float) -> None:
    hop_seconds = ops.HOP / ops.SAMPLE_RATE
    patch_frames = 256 * heat.shape[1] // ops.BANDS  # either shape of patch holds 256 values
    end = start + len(mel) * hop_seconds
    patches_end = start + len(heat) * patch_frames * hop_seconds
    axes.imshow(mel.T.numpy(), cmap="gray", origin="lower", extent=(start, end, 0, ops.BANDS))
    extent = start, patches_end, 0, ops.BANDS
    axes.imshow(heat.T, cmap=HEAT, vmin=0, vmax=1, origin="lower", extent=extent, interpolation="nearest")
    bank = mel_bank(STYLES["tvlt"])
    kilohertz = bank.argmax(1).numpy() / (bank.shape[1] - 1) * ops.SAMPLE_RATE / 2000  # at each band's peak
    axes.set_yticks(np.interp(KILOHERTZ_TICKS, kilohertz, np.arange(ops.BANDS) + 0.5), map(str, KILOHERTZ_TICKS))
    axes.set(xlim=(start, end), aspect="auto", xlabel="seconds", ylabel="kHz")
