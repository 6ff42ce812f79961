"""Words about a clip, read together with it by MERLOT or RESERVE."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import tvlt_kernels as ops

from ...batch import Batch, ClipInfo
from ...models.merlot import Merlot
from ...models.merlot import model as merlot
from ...models.reserve import Reserve
from ...models.reserve.sequences import MASK, START, THIRDS, JointSequence
from ...models.text import Text

MAX_GAIN = 10  # 20 dB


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
    """The layout of fine-tuning: the prompt is segment 0, which has no frame, and the clip's count from 1."""
    video = batch.own_video()
    segments = video.shape[1]
    sequences = []
    for prompt in prompts:
        first = prompt.clip * segments
        sequence = JointSequence(frames=[(first + segment, 1 + segment) for segment in range(segments)])
        sequence.add_ids([START, *_masked_ids(model, prompt, model.config.max_text_tokens - 1)], 0)
        room = model.config.max_text_tokens - len(sequence.tokens)
        if evidence == "subtitles":
            _add_subtitles(model, sequence, batch.clips[prompt.clip], room)
        if evidence == "sound" and batch.clips[prompt.clip].samples:
            _add_sound(model, sequence, sequence.frames)
        sequences.append(sequence)
    return _encode(model, batch, video, sequences, evidence)


def read_blanks(model: Reserve, batch: Batch, prompts: Sequence[Prompt], evidence: str) -> Tensor:
    """As `read_prompts`, but in the layout of pretraining, for a model that knows no other.

    Segments count from 0 and each has a frame. The prompt is said in the last one, in place of its sound.
    """
    video = batch.own_video()
    segments = video.shape[1]
    sequences = []
    for prompt in prompts:
        first = prompt.clip * segments
        sequence = JointSequence(frames=[(first + segment, segment) for segment in range(segments)])
        asked = _masked_ids(model, prompt, model.config.max_text_tokens)
        if evidence == "subtitles":
            _add_subtitles(model, sequence, batch.clips[prompt.clip], model.config.max_text_tokens - len(asked))
        if evidence == "sound" and batch.clips[prompt.clip].samples:
            _add_sound(model, sequence, sequence.frames[:-1])
        sequence.add_ids(asked, segments - 1)
        sequences.append(sequence)
    return _encode(model, batch, video, sequences, evidence)


def _masked_ids(model: Reserve, prompt: Prompt, most: int) -> list[int]:
    """A long prompt keeps the words nearest to its mask, among which is a question's choice."""
    before = model.tokenizer.encode(prompt.before)
    room = most - 1
    after = model.tokenizer.encode(prompt.after)[: max(room - len(before), room // 2)]
    excess = max(len(before) + len(after) - room, 0)
    return [*before[excess:], MASK, *after]


def _add_subtitles(model: Reserve, sequence: JointSequence, clip: ClipInfo, room: int) -> None:
    """The wordiest segments are cut first, so that the last ones are not left without words."""
    said = [model.tokenizer.encode(" ".join(words)) for words in clip.words_by_part(len(sequence.frames))]
    shortest_first = sorted(range(len(said)), key=lambda place: len(said[place]))
    for done, place in enumerate(shortest_first):
        said[place] = said[place][: room // (len(said) - done)]
        room -= len(said[place])
    for ids, (_frame, segment) in zip(said, sequence.frames, strict=True):
        sequence.add_ids(ids, segment)


def _add_sound(model: Reserve, sequence: JointSequence, frames: list[tuple[int, int]]) -> None:
    """All of it, whatever `max_text_tokens` is: the number of segments bounds it."""
    for frame, segment in frames:
        for third in range(THIRDS):
            sequence.add_audio(frame * THIRDS + third, model.audio_slots, segment)


def _encode(model: Reserve, batch: Batch, video: Tensor, sequences: list[JointSequence], evidence: str) -> Tensor:
    has_sound = evidence == "sound" and any(clip.samples for clip in batch.clips)
    thirds = mel_thirds(batch, video.shape[1], model.config.audio_frames) if has_sound else None
    return model.embed(sequences, video, thirds)


def mel_thirds(batch: Batch, segments: int, size: int) -> Tensor:
    """RESERVE's Mel, [thirds, size, bands], evenly spaced in each segment; those of a short one end in silence."""
    lengths = [clip.samples // segments for clip in batch.clips]
    longest = max(*lengths, 1)
    padded = [
        F.pad(waveform[: segments * length].view(segments, length), (0, longest - length))
        for waveform, length in zip(batch.waveforms, lengths, strict=True)
    ]
    pieces = torch.stack(padded)
    mel, frames = ops.log_mel(pieces.flatten(0, 1), torch.tensor(lengths).repeat_interleave(segments), style="reserve")
    # The op brings each segment's peak to 1, and scaling its energy back leaves one gain for the whole window.
    # The release's is the whole video's, which we do not decode. The limit keeps a pause from sounding like speech.
    peaks = pieces.amax(2).maximum(-pieces.amin(2))
    gains = peaks / peaks.amax(1, keepdim=True).clamp(min=1 / MAX_GAIN)
    mel = (mel.expm1() * gains.view(-1, 1, 1).square()).log1p()
    taken = (frames // THIRDS).clamp(max=size)[:, None, None]
    gaps = (frames[:, None, None] - THIRDS * taken) // (THIRDS + 1)
    rows = gaps + torch.arange(THIRDS)[:, None] * (taken + gaps) + torch.arange(size)
    rows = ops.to_device(rows.where(torch.arange(size) < taken, mel.shape[1]).flatten(1), mel.device)
    return F.pad(mel, (0, 0, 0, 1)).take_along_dim(rows[..., None], 1).view(-1, size, mel.shape[2])
