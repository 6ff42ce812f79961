"""MERLOT RESERVE: frame, audio and span encoders, and a joint encoder over all three (Zellers et al., 2022)."""

import dataclasses
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tvlt_kernels as ops
from tvlt_kernels import STYLES

from ..batch import Batch, ClipSettings
from ..errors import SettingError
from ..settings import setting
from . import heads
from .base import Model, Prompt, StackConfig
from .patches import Part, learned
from .reserve_layers import SCALED_CHANNELS, AttentionPool, Encoder, SummarisingEncoder, centred, grid_coordinates
from .text import Text, word_table
from .transformer import linear

START, MASK, MASK_AUDIO, AUDIO_SPAN, FRAME_QUERY, FIRST_WORD = 1, 3, 4, 5, 6, 10
READ = (MASK, MASK_AUDIO, FRAME_QUERY)  # the tokens whose outputs count
PATCH, THIRDS, SPAN_TOKENS, AUDIO_POOL = 16, 3, 15, 5
MEL = STYLES["reserve"]


@dataclasses.dataclass(frozen=True)
class ReserveConfig(StackConfig):
    dropout: float = setting(0.0, "RESERVE has none", high=0)
    audio_depth: int = setting(12, "the audio encoder's layers", low=1)
    span_depth: int = setting(4, "the span encoder's layers", low=1)
    audio_frames: int = setting(60, "the Mel frames in a third of a segment; a multiple of 10", low=10)
    max_text_tokens: int = setting(160, "where the words and audio tokens of a sequence with frames are cut", low=3)
    tokenizer: str = setting("google-bert/bert-base-uncased", "a Hugging Face id, a tokenizer.json, or 'hashed'")
    vocabulary: int = setting(32_768, "the rows of the word table", low=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width // self.heads < SCALED_CHANNELS or self.audio_frames % (2 * AUDIO_POOL):
            raise SettingError(f"RESERVE needs heads of {SCALED_CHANNELS} or more, and audio_frames a multiple of 10")


@dataclasses.dataclass
class Script:
    """One sequence for the joint encoder. Frames and thirds are numbered through the whole batch."""

    tokens: list[tuple[int, int, int]] = dataclasses.field(default_factory=list)  # id, segment, and what it refers to
    frames: list[tuple[int, int]] = dataclasses.field(default_factory=list)  # frame and segment

    def say(self, ids: Iterable[int], segment: int, about: int = -1) -> None:
        self.tokens += [(each, segment, about) for each in ids]

    def play(self, third: int, slots: int, segment: int) -> None:
        self.tokens += [(AUDIO_SPAN, segment, third * slots + slot) for slot in range(slots)]

    def cut(self, most: int) -> "Script":
        """Loses its last tokens, other than those that are read."""
        room = most - sum(token[0] in READ for token in self.tokens)
        return Script([token for token in self.tokens if token[0] in READ or (room := room - 1) >= 0], self.frames)


class Reserve(Model):
    name, config_class, reserved_ids = "reserve", ReserveConfig, FIRST_WORD
    config: ReserveConfig

    def __init__(self, config: ReserveConfig | None = None) -> None:
        super().__init__()
        self.config = config = config or ReserveConfig()
        width, count = config.width, config.heads
        self.frame_patches, self.audio_patches = linear(3 * PATCH**2, width), linear(2 * (MEL.bands + 1), width)
        self.frame_encoder, self.frame_pool = (
            SummarisingEncoder(width, config.depth, count),
            AttentionPool(width, count),
        )
        self.audio_encoder, self.audio_pool = (
            SummarisingEncoder(width, config.audio_depth, count),
            AttentionPool(width, count),
        )
        self.words, self.span_encoder = (
            word_table(config.vocabulary, width),
            SummarisingEncoder(width, config.span_depth, count),
        )
        self.joint, self.head = Encoder(width, config.depth, count), linear(width, width)
        self.log_scales = learned(3)  # of the frame, audio and text terms
        nn.init.ones_(self.log_scales)
        self.classifier = heads.one_layer(width, config.outputs) if config.outputs else None
        self.audio_slots = config.audio_frames // 2 // AUDIO_POOL

    def encode_frames(self, video: Tensor) -> tuple[Tensor, Tensor]:
        """Each frame's summary, and [frames, lines, columns, width] with one token a 32 x 32 square."""
        frames, (lines, columns) = video.flatten(0, 1)[:, None], (side // PATCH for side in video.shape[3:])
        weight = self.frame_patches.weight / 2  # the op scales pixels to [-1, 1], and this model reads [0, 1]
        bias = (self.frame_patches.bias + weight.sum(1)).expand(lines * columns, -1)
        tokens = ops.patch_embedding(
            frames, torch.arange(len(frames) * len(bias)), weight.view(-1, 3, PATCH, PATCH), bias
        )
        places = grid_coordinates(lines, columns).repeat(len(frames), 1)
        summaries, states = self.frame_encoder(Part.even(tokens.view(len(frames), len(bias), -1)), places, True)
        windows = states.view(len(frames), lines // 2, 2, columns // 2, 2, -1).transpose(2, 3).flatten(3, 4)
        return summaries, self.frame_pool(windows.flatten(0, 2)).unflatten(0, windows.shape[:3])

    def encode_audio(self, batch: Batch, segments: int) -> tuple[Tensor, Tensor]:
        """For each third of each segment: its summary, and `audio_slots` rows of pooled tokens."""
        mel = self._thirds(batch, segments)
        pairs = F.pad(mel, (0, 1), value=1).view(len(mel), -1, 2 * (MEL.bands + 1))  # the last channel is the speed
        places = (centred(pairs.shape[1]) / pairs.shape[1]).repeat(len(mel))[:, None]
        summaries, states = self.audio_encoder(Part.even(self.audio_patches(pairs)), places, True)
        return summaries, self.audio_pool(states.reshape(-1, AUDIO_POOL, states.shape[2]))

    def _thirds(self, batch: Batch, segments: int) -> Tensor:
        """[thirds, audio_frames, bands], evenly spaced in each segment; those of a short one end in silence."""
        lengths, size = [clip.samples // segments for clip in batch.clips], self.config.audio_frames
        pieces = [
            F.pad(row[: segments * n].view(segments, n), (0, max(lengths) - n))
            for row, n in zip(batch.waveforms, lengths, strict=True)
        ]
        mel, frames = ops.log_mel(torch.cat(pieces), torch.tensor(lengths).repeat_interleave(segments), style="reserve")
        taken = (frames // THIRDS).clamp(max=size)[:, None, None]
        gaps = (frames[:, None, None] - THIRDS * taken) // (THIRDS + 1)
        rows = gaps + torch.arange(THIRDS)[:, None] * (taken + gaps) + torch.arange(size)
        rows = ops.to_device(rows.where(torch.arange(size) < taken, mel.shape[1]).flatten(1), mel.device)
        return F.pad(mel, (0, 0, 0, 1)).take_along_dim(rows[..., None], 1).view(-1, size, MEL.bands)

    def encode_spans(self, spans: Sequence[Sequence[int]]) -> Tensor:
        text = Text.of([each[:SPAN_TOKENS] for each in spans])
        places = (text.present.nonzero()[:, 1:] + 1) / (SPAN_TOKENS + 1)
        return self.span_encoder(text.look_up(self.words), places, False)[0]

    def encode_jointly(self, scripts: Sequence[Script], frames: Tensor, audio: Tensor | None) -> Tensor:
        """The states of the READ tokens, in order, from the second results of `encode_frames` and `encode_audio`."""
        ids, segments, about = torch.tensor([token for script in scripts for token in script.tokens]).unbind(1)
        shown, shown_segments = (
            torch.tensor([each for script in scripts for each in script.frames]).view(-1, 2).long().unbind(1)
        )
        grid, counts = grid_coordinates(*frames.shape[1:3]), torch.tensor([len(script.tokens) for script in scripts])
        places = torch.cat([torch.arange(1, count + 1) for count in counts.tolist()])
        # The axes are line, column, segment and place in the text.
        of_words = F.pad(torch.stack([segments / 16, places / 1024], 1), (2, 0))
        of_frames = torch.cat(
            [grid.repeat(len(shown), 1), shown_segments.repeat_interleave(len(grid))[:, None] / 16], 1
        )
        coordinates = torch.cat([of_words, F.pad(of_frames, (0, 1))])
        # One gather puts words, frames and audio in their order.
        pools = [
            self.words(ops.to_device(ids, frames.device)),
            frames.flatten(0, 2),
            *([] if audio is None else [audio]),
        ]
        said = torch.arange(len(ids)).where(ids != AUDIO_SPAN, len(ids) + len(pools[1]) + about)
        seen = len(ids) + (shown[:, None] * len(grid) + torch.arange(len(grid))).flatten()
        frame_counts = len(grid) * torch.tensor([len(script.frames) for script in scripts])
        order = torch.cat([torch.repeat_interleave(each) for each in (counts, frame_counts)]).argsort(stable=True)
        tokens = torch.cat(pools).index_select(0, ops.to_device(torch.cat([said, seen])[order], frames.device))
        wanted = F.pad(torch.isin(ids, torch.tensor(READ)), (0, len(seen)))
        return self.joint(tokens, counts + frame_counts, wanted[order], coordinates[order])

    def read(self, batch: Batch, prompts: Sequence[Prompt], subtitles: bool = False, sound: bool = False) -> Tensor:
        """The state of each prompt's MASK. The prompt is segment 0, and the clip's segments count from 1."""
        video, scripts = batch.own_video(), []
        segments = video.shape[1]
        for prompt in prompts:
            clip, first = batch.clips[prompt.clip], prompt.clip * segments
            script = Script(frames=[(first + at, 1 + at) for at in range(segments)])
            script.say([START, *self.tokenizer.encode(prompt.before), MASK, *self.tokenizer.encode(prompt.after)], 0)
            for at, words in enumerate(clip.words_by_part(segments)):
                for third in range(THIRDS) if sound and clip.samples else ():
                    script.play((first + at) * THIRDS + third, self.audio_slots, 1 + at)
                script.say(self.tokenizer.encode(" ".join(words)) if subtitles else (), 1 + at)
            scripts.append(script.cut(self.config.max_text_tokens))
        return self.encode_jointly(
            scripts, self.encode_frames(video)[1], self.encode_audio(batch, segments)[1] if sound else None
        )

    def embed_clips(self, batch: Batch) -> Tensor:
        return self.read(batch, [Prompt(clip) for clip in range(len(batch.clips))], sound=True)

    @property
    def reads_sound(self) -> bool:
        return True

    def check_fits(self, clips: ClipSettings) -> None:
        if clips.frame_height % 32 or clips.frame_width % 32 or clips.sample_rate != MEL.sample_rate:
            raise SettingError(
                f"RESERVE takes frames whose sides are multiples of 32, and sound at {MEL.sample_rate} Hz"
            )
