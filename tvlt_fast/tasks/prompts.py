"""Words about a clip, read together with it by MERLOT or RESERVE."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import tvlt_kernels as ops

from ..batch import Batch
from ..models.merlot import Merlot
from ..models.merlot import model as merlot
from ..models.reserve import Reserve
from ..models.reserve.sequences import MASK, START, THIRDS, JointSequence
from ..models.text import Text


class Prompt(NamedTuple):
    """Words about one of a batch's clips. A model with a mask token puts it between the two parts."""

    clip: int
    before: str = ""
    after: str = ""


def read_prompts(model: Merlot | Reserve, batch: Batch, prompts: Sequence[Prompt], evidence: str) -> Tensor:
    """A state for each prompt, [prompts, width]. `evidence` is "frames", or with them "subtitles" or "sound"."""
    if isinstance(model, Merlot):
        return _read_with_merlot(model, batch, prompts, evidence)
    return _read_with_reserve(model, batch, prompts, evidence)


def _read_with_merlot(model: Merlot, batch: Batch, prompts: Sequence[Prompt], evidence: str) -> Tensor:
    """Subtitles get the room that the prompt leaves."""
    room = model.config.max_text_tokens - 2
    rows = []
    for prompt in prompts:
        asked = merlot_ids(model, prompt.before)[-room:]
        words = batch.clips[prompt.clip].words if evidence == "subtitles" else ()
        heard = merlot_ids(model, " ".join(word for _, word in words))
        rows.append([merlot.START, *heard[: room - len(asked)], *asked, merlot.END])
    frame_counts = torch.tensor(batch.frame_counts[: len(batch.clips)])
    owners = torch.tensor([prompt.clip for prompt in prompts])
    return model.embed(batch.own_video(), frame_counts, Text.of(rows), owners)


def merlot_ids(model: Merlot, text: str) -> list[int]:
    return model.tokenizer.encode(f" {text}") if text else []  # GPT-2's words start with their space


def _read_with_reserve(model: Reserve, batch: Batch, prompts: Sequence[Prompt], evidence: str) -> Tensor:
    """The prompt is segment 0, and the clip's segments count from 1."""
    video = batch.own_video()
    segments = video.shape[1]
    encode = model.tokenizer.encode
    sequences = []
    for prompt in prompts:
        clip = batch.clips[prompt.clip]
        first = prompt.clip * segments
        sequence = JointSequence(frames=[(first + segment, 1 + segment) for segment in range(segments)])
        sequence.add_ids([START, *encode(prompt.before), MASK, *encode(prompt.after)], 0)
        for segment, words in enumerate(clip.words_by_part(segments)):
            if evidence == "sound" and clip.samples:
                for third in range(THIRDS):
                    sequence.add_audio((first + segment) * THIRDS + third, model.audio_slots, 1 + segment)
            if evidence == "subtitles":
                sequence.add_ids(encode(" ".join(words)), 1 + segment)
        sequences.append(sequence.truncated(model.config.max_text_tokens))
    thirds = mel_thirds(batch, segments, model.config.audio_frames) if evidence == "sound" else None
    return model.embed(sequences, video, thirds)


def mel_thirds(batch: Batch, segments: int, size: int) -> Tensor:
    """RESERVE's Mel, [thirds, size, bands], evenly spaced in each segment; those of a short one end in silence."""
    lengths = [clip.samples // segments for clip in batch.clips]
    pieces = [
        F.pad(waveform[: segments * length].view(segments, length), (0, max(lengths) - length))
        for waveform, length in zip(batch.waveforms, lengths, strict=True)
    ]
    mel, frames = ops.log_mel(torch.cat(pieces), torch.tensor(lengths).repeat_interleave(segments), style="reserve")
    taken = (frames // THIRDS).clamp(max=size)[:, None, None]
    gaps = (frames[:, None, None] - THIRDS * taken) // (THIRDS + 1)
    rows = gaps + torch.arange(THIRDS)[:, None] * (taken + gaps) + torch.arange(size)
    rows = ops.to_device(rows.where(torch.arange(size) < taken, mel.shape[1]).flatten(1), mel.device)
    return F.pad(mel, (0, 0, 0, 1)).take_along_dim(rows[..., None], 1).view(-1, size, mel.shape[2])
