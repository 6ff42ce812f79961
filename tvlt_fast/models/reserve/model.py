"""MERLOT RESERVE: frame, audio and span encoders, and a joint encoder over all three (Zellers et al., 2022)."""

import dataclasses
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tvlt_kernels as ops
from tvlt_kernels import STYLES

from ...batch import ClipSettings
from ...errors import SettingError
from ...settings import setting
from .. import heads
from ..base import Model, StackConfig
from ..layers import is_plain, learned, linear
from ..packing import PackedTokens
from ..patches import Patches, leading_slots, patch_values
from ..text import Text, word_table
from .layers import SCALED_CHANNELS, AttentionPool, Encoder, SummarisingEncoder, centred, grid_coordinates
from .sequences import AUDIO_SPAN, FIRST_WORD, READ, JointSequence

PATCH = 16
SPAN_TOKENS = 15  # the most in a span
AUDIO_POOL = 5  # the audio encoder's tokens that make one of the joint encoder's
MEL = STYLES["reserve"]


@dataclasses.dataclass(frozen=True)
class ReserveConfig(StackConfig):
    dropout: float = setting(0.0, "RESERVE has none", high=0)
    audio_depth: int = setting(12, "the audio encoder's layers", low=1)
    span_depth: int = setting(4, "the span encoder's layers", low=1)
    audio_frames: int = setting(60, "the Mel frames in a third of a segment; a multiple of 10", low=10)
    max_text_tokens: int = setting(160, "where a sequence with frames is cut; a prompt's sound is never cut", low=3)
    tokenizer: str = setting("google-bert/bert-base-uncased", "a Hugging Face id, a tokenizer.json, or 'hashed'")
    vocabulary: int = setting(32_768, "the rows of the word table", low=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width // self.heads < SCALED_CHANNELS or self.audio_frames % (2 * AUDIO_POOL):
            raise SettingError(f"RESERVE needs heads of {SCALED_CHANNELS} or more, and audio_frames a multiple of 10")


class Reserve(Model):
    name = "reserve"
    config_class = ReserveConfig
    reserved_ids = FIRST_WORD
    config: ReserveConfig

    def __init__(self, config: ReserveConfig | None = None) -> None:
        super().__init__()
        self.config = config = config or ReserveConfig()
        width = config.width
        self.frame_patches = linear(3 * PATCH**2, width)
        self.audio_patches = linear(2 * (MEL.bands + 1), width)
        self.frame_encoder = SummarisingEncoder(width, config.depth, config.heads, config.drop_path)
        self.frame_pool = AttentionPool(width, config.heads)
        self.audio_encoder = SummarisingEncoder(width, config.audio_depth, config.heads, config.drop_path)
        self.audio_pool = AttentionPool(width, config.heads)
        self.words = word_table(config.vocabulary, width)
        self.span_encoder = SummarisingEncoder(width, config.span_depth, config.heads, config.drop_path)
        self.joint = Encoder(width, config.depth, config.heads, config.drop_path)
        self.head = linear(width, width)
        self.log_scales = learned(3)  # of the frame, audio and text terms
        nn.init.ones_(self.log_scales)
        self.classifier = heads.one_layer(width, config.outputs) if config.outputs else None
        self.audio_slots = config.audio_frames // 2 // AUDIO_POOL

    def embed(self, sequences: Sequence[JointSequence], video: Tensor, thirds: Tensor | None = None) -> Tensor:
        """The states of the sequences' READ tokens. The tensors are those of `encode_frames` and `encode_audio`."""
        _summaries, frames = self.encode_frames(video)
        return self.encode_jointly(sequences, frames, None if thirds is None else self.encode_audio(thirds)[1])

    def encode_frames(self, video: Tensor) -> tuple[Tensor, Tensor]:
        """From uint8 [clips, segments, 3, height, width]: each frame's summary, and [frames, lines, columns, width]
        with one token a 32 x 32 square.
        """
        frames = video.flatten(0, 1)[:, None]
        count = len(frames)
        lines = video.shape[3] // PATCH
        columns = video.shape[4] // PATCH
        slots = lines * columns
        patches = Patches(frames, (PATCH, PATCH), None, leading_slots(torch.full((count,), slots), slots))
        places = grid_coordinates(lines, columns).repeat(count, 1)
        summaries, states = self.frame_encoder(PackedTokens(self._project(patches), patches.counts), places, True)
        windows = states.view(count, lines // 2, 2, columns // 2, 2, -1).transpose(2, 3).flatten(3, 4)
        return summaries, self.frame_pool(windows.flatten(0, 2)).unflatten(0, windows.shape[:3])

    def _project(self, patches: Patches) -> Tensor:
        """The ops scale pixels to [-1, 1], and this model reads [0, 1]."""
        if not is_plain(self.frame_patches, nn.Linear):
            return self.frame_patches((patch_values(patches, self.log_scales.dtype) + 1) / 2)
        weight = self.frame_patches.weight / 2
        bias = (self.frame_patches.bias + weight.sum(1)).expand(patches.ids.shape[1], -1)
        return ops.patch_embedding(patches.source, patches.index, weight.view(-1, 3, PATCH, PATCH), bias)

    def encode_audio(self, thirds: Tensor) -> tuple[Tensor, Tensor]:
        """From Mel, [thirds, audio_frames, bands]: each third's summary, and `audio_slots` rows of pooled tokens."""
        count = len(thirds)
        pairs = F.pad(thirds, (0, 1), value=1).view(count, -1, 2 * (MEL.bands + 1))  # the last channel is the speed
        places = (centred(pairs.shape[1]) / pairs.shape[1]).repeat(count)[:, None]
        summaries, states = self.audio_encoder(PackedTokens.even(self.audio_patches(pairs)), places, True)
        return summaries, self.audio_pool(states.reshape(-1, AUDIO_POOL, states.shape[2]))

    def encode_spans(self, spans: Sequence[Sequence[int]]) -> Tensor:
        text = Text.of([span[:SPAN_TOKENS] for span in spans])
        places = (text.present.nonzero()[:, 1:] + 1) / (SPAN_TOKENS + 1)
        return self.span_encoder(text.look_up(self.words), places, False)[0]

    def encode_jointly(self, sequences: Sequence[JointSequence], frames: Tensor, audio: Tensor | None) -> Tensor:
        """The states of the READ tokens, in order, from the second results of `encode_frames` and `encode_audio`."""
        device = frames.device
        ids, segments, targets = torch.tensor([token for sequence in sequences for token in sequence.tokens]).unbind(1)
        words = self.words(ops.to_device(ids, device))
        if audio is not None:
            rows = torch.arange(len(ids)).where(ids != AUDIO_SPAN, len(ids) + targets)
            words = torch.cat([words, audio]).index_select(0, ops.to_device(rows, device))
        word_counts = torch.tensor([len(sequence.tokens) for sequence in sequences])

        shown_frames = torch.tensor([frame for sequence in sequences for frame in sequence.frames], dtype=torch.int64)
        shown, shown_segments = shown_frames.view(-1, 2).unbind(1)
        grid = grid_coordinates(frames.shape[1], frames.shape[2])
        squares = frames.index_select(0, ops.to_device(shown, device)).flatten(0, 2)
        square_counts = len(grid) * torch.tensor([len(sequence.frames) for sequence in sequences])

        # The axes are line, column, segment and place in the text.
        places = torch.cat([torch.arange(1, count + 1) for count in word_counts.tolist()])
        of_words = F.pad(torch.stack([segments / 16, places / 1024], 1), (2, 0))
        times = shown_segments.repeat_interleave(len(grid))[:, None] / 16
        of_squares = F.pad(torch.cat([grid.repeat(len(shown), 1), times], 1), (0, 1))
        parts = [PackedTokens(words, word_counts), PackedTokens(squares, square_counts)]
        return self.joint(parts, [of_words, of_squares], [torch.isin(ids, torch.tensor(READ)), False])

    @property
    def reads_sound(self) -> bool:
        return True

    def check_fits(self, clips: ClipSettings) -> None:
        if clips.frame_height % 32 or clips.frame_width % 32 or clips.sample_rate != MEL.sample_rate:
            raise SettingError(
                f"RESERVE takes frames whose sides are multiples of 32, and sound at {MEL.sample_rate} Hz"
            )
