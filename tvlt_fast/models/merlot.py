"""MERLOT: a hybrid frame encoder under a joint encoder of frames and transcript (Zellers et al., 2021)."""

import dataclasses
import re
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tvlt_kernels as ops

from ..batch import Batch, ClipInfo, ClipSettings
from ..errors import SettingError
from ..settings import setting
from . import heads
from .base import Model, Prompt, StackConfig
from .padded import Padding
from .patches import Part, interleave, learned
from .resnet import resnet
from .text import Text, word_table
from .transformer import Style, Transformer, linear

MASK, START, END, FIRST_WORD = 1, 2, 3, 100
GRID, ROWS = 64, 1024  # of the tables of places in a frame, and of places in time or text
SHUFFLED = 64  # frame indices from this one up say nothing of when the frame was shown


@dataclasses.dataclass(frozen=True)
class MerlotConfig(StackConfig):
    resnet_width: int = setting(64, "the inner width of the ResNet's first stage", low=4)
    resnet_depths: str = setting("3,4,9", "the blocks in each of the ResNet's three stages")
    segment_tokens: int = setting(32, "where a segment's transcript is cut", low=2)
    max_text_tokens: int = setting(184, "where a question, its subtitles and a choice are cut", low=3, high=ROWS)
    tokenizer: str = setting("openai-community/gpt2", "a Hugging Face id, a tokenizer.json, or 'hashed'")
    vocabulary: int = setting(50_370, "the rows of the word table", low=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"[1-9]\d?(,[1-9]\d?){2}", self.resnet_depths):
            raise SettingError(f"resnet_depths must be three numbers such as 3,4,9, not {self.resnet_depths!r}")


class FrameEncoder(nn.Module):
    def __init__(self, config: MerlotConfig, style: Style) -> None:
        super().__init__()
        self.resnet = resnet(config.resnet_width, [int(each) for each in config.resnet_depths.split(",")])
        self.projection = linear(16 * config.resnet_width, config.width)
        self.places, self.cls_tokens = learned(GRID, GRID, config.width), learned(2, config.width)
        self.norm, self.stack = nn.LayerNorm(config.width), Transformer(config.width, config.depth, config.heads, style)

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """From uint8 [frames, 3, height, width]: the two [CLS] states, and a grid of one state a 32 x 32 square."""
        grid = self.projection(self.resnet(frames.to(self.places.dtype) / 255 - 0.5).permute(0, 2, 3, 1))
        count, lines, columns, _ = grid.shape
        tokens = torch.cat(
            [self.cls_tokens.expand(count, -1, -1), (grid + self.places[:lines, :columns]).flatten(1, 2)], 1
        )
        states = self.stack(*Part.even(self.norm(tokens))).view(tokens.shape)
        return states[:, :2], states[:, 2:].view(count, lines // 2, 2, columns // 2, 2, -1).mean((2, 4))


class WordEmbedding(nn.Module):
    """Each pass has positions and a norm of its own, over the one word table."""

    def __init__(self, config: MerlotConfig) -> None:
        super().__init__()
        self.places, self.norm, self.dropout = (
            learned(ROWS, config.width),
            nn.LayerNorm(config.width),
            nn.Dropout(config.dropout),
        )

    def forward(self, words: Tensor, text: Text) -> Part:
        return Part(self.dropout(self.norm(words + text.positions(self.places))), text.counts)


class Merlot(Model):
    name, config_class, reserved_ids = "merlot", MerlotConfig, FIRST_WORD
    config: MerlotConfig

    def __init__(self, config: MerlotConfig | None = None) -> None:
        super().__init__()
        self.config = config = config or MerlotConfig()
        width, style = config.width, Style(1e-5, config.dropout)
        self.frame_encoder, self.joint = (
            FrameEncoder(config, style),
            Transformer(width, config.depth, config.heads, style),
        )
        self.frame_indices, self.frame_norm = word_table(ROWS, width), nn.LayerNorm(width)
        self.places, self.cls_place = learned(GRID, GRID, width), learned(1, width)
        self.words = word_table(config.vocabulary, width)
        self.joint_words, self.lone_words = WordEmbedding(config), WordEmbedding(config)

        self.frame_head, self.text_head = (heads.two_layers(width, width, width) for _ in range(2))
        self.word_head = nn.Sequential(linear(width, width), nn.GELU(), nn.LayerNorm(width))
        self.word_bias = nn.Parameter(torch.zeros(config.vocabulary))
        self.text_frame_head, self.frame_frame_head = (heads.two_layers(2 * width, width, 4) for _ in range(2))
        self.classifier = heads.two_layers(width, width // 2, config.outputs) if config.outputs else None

    def transcript(self, clips: Sequence[ClipInfo], segments: int) -> Text:
        """[clips, segments * segment_tokens]: each segment starts its own block of slots with START."""
        size = self.config.segment_tokens
        rows = [[START, *self._ids(" ".join(words))][:size] for clip in clips for words in clip.words_by_part(segments)]
        return Text(Text.of(rows, size).ids.view(len(clips), -1))

    def read_alone(self, text: Text) -> tuple[Tensor, Tensor]:
        """The text-only pass: each segment's first state, and the attention that each token received."""
        tokens, lengths = self.lone_words(text.look_up(self.words).tokens, text)
        attend = AttentionReceived(Padding(lengths, tokens.device))
        return self.joint(tokens, lengths, text.ids[text.present] == START, attend), attend.padding.pack(attend.totals)

    def frame_tokens(self, cls_states: Tensor, grid: Tensor, indices: Tensor) -> Tensor:
        """[frames, tokens, width] for the joint encoder. `indices`, on the host, say when each frame was shown."""
        tokens = [
            cls_states[:, :1] + self.cls_place,
            (grid + self.places[: grid.shape[1], : grid.shape[2]]).flatten(1, 2),
        ]
        return self.frame_norm(torch.cat(tokens, 1) + self.frame_indices(ops.to_device(indices, grid.device))[:, None])

    def word_logits(self, states: Tensor) -> Tensor:
        return F.linear(self.word_head(states), self.words.weight, self.word_bias)

    def read(self, batch: Batch, prompts: Sequence[Prompt], subtitles: bool = False, sound: bool = False) -> Tensor:
        """The first word's state for each prompt. Subtitles get the room that the prompt leaves."""
        video, rows = batch.own_video(), []
        indices = torch.arange(video.shape[1]).repeat(len(video))
        cls_states, grid = self.frame_encoder(video.flatten(0, 1))
        frames = self.frame_tokens(cls_states, grid, indices).unflatten(0, video.shape[:2])
        for prompt in prompts:
            room = self.config.max_text_tokens - 2
            asked = self._ids(prompt.before)[-room:]
            heard = self._ids(" ".join(word for _, word in batch.clips[prompt.clip].words)) if subtitles else []
            rows.append([START, *heard[: room - len(asked)], *asked, END])
        text = Text.of(rows)
        counts = torch.tensor([batch.frame_counts[each.clip] * frames.shape[2] for each in prompts])
        rows_shown = torch.cat(
            [
                each.clip * frames[0].shape[:2].numel() + torch.arange(count)
                for each, count in zip(prompts, counts.tolist(), strict=True)
            ]
        )
        shown = Part(frames.flatten(0, 2).index_select(0, ops.to_device(rows_shown, video.device)), counts)
        parts = self.joint_words(text.look_up(self.words).tokens, text), shown
        return self.joint(*interleave(*parts, read=[text.ids[text.present] == START, False]))

    def embed_clips(self, batch: Batch) -> Tensor:
        return self.read(batch, [Prompt(clip) for clip in range(len(batch.clips))])

    def check_fits(self, clips: ClipSettings) -> None:
        if any(side % 32 or side > 16 * GRID for side in (clips.frame_height, clips.frame_width)):
            raise SettingError(f"MERLOT takes frames whose sides are multiples of 32, up to {16 * GRID}")
        if clips.num_frames > (most := min(ROWS // self.config.segment_tokens, SHUFFLED)):
            raise SettingError(f"this model has positions for {most} segments, not num_frames {clips.num_frames}")

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(f" {text}") if text else []  # GPT-2's words start with their space


class AttentionReceived:
    """Attention that also adds up, over layers and queries, the mean weight that the heads give each key."""

    def __init__(self, padding: Padding) -> None:
        self.padding, self.totals = padding, torch.zeros(padding.present.shape, device=padding.present.device)

    def __call__(self, qkv: Tensor, cu_seqlens: Tensor, max_len: int) -> Tensor:
        self.record(self.padding.pad(qkv.detach()))
        return ops.attention(qkv, cu_seqlens, max_len)

    def record(self, padded: Tensor) -> None:
        weights = self.padding.weights(padded, padded.shape[-1] ** -0.5).mean(1)
        self.totals = self.totals + (weights * self.padding.present[..., None]).sum(1)
