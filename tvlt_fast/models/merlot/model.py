"""MERLOT: a hybrid frame encoder under a joint encoder of frames and transcript (Zellers et al., 2021)."""

import dataclasses
import re

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tvlt_kernels as ops

from ...batch import ClipSettings
from ...errors import SettingError
from ...settings import setting
from .. import heads
from ..base import DropoutConfig, Model
from ..layers import learned, linear
from ..packing import PackedTokens, interleave, plan_stack
from ..padded import Padding
from ..patches import leading_slots
from ..text import Text, word_table
from ..tokenizer import HASHED
from ..transformer import BlockOptions, Transformer
from . import roberta
from .resnet import resnet

MASK = 1
START = 2
END = 3
FIRST_WORD = 100
GRID = 64  # the side of the tables of places in a frame
ROWS = 1024  # of the tables of places in time or text
SHUFFLED = 64  # frame indices from this one up say nothing of when the frame was shown


@dataclasses.dataclass(frozen=True)
class MerlotConfig(DropoutConfig):
    resnet_width: int = setting(64, "the inner width of the ResNet's first stage", low=4)
    resnet_depths: str = setting("3,4,9", "the blocks in each of the ResNet's three stages")
    segment_tokens: int = setting(32, "where a segment's transcript is cut", low=2)
    max_text_tokens: int = setting(184, "where a question, its subtitles and a choice are cut", low=3, high=ROWS)
    tokenizer: str = setting("openai-community/gpt2", "a Hugging Face id, a tokenizer.json, or 'hashed'")
    vocabulary: int = setting(50_370, "the rows of the word table", low=1)
    joint_init: str = setting("auto", "a RoBERTa that a new joint encoder starts from, or 'none'; auto is roberta-base")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"[1-9]\d?(,[1-9]\d?){2}", self.resnet_depths):
            raise SettingError(f"resnet_depths must be three numbers such as 3,4,9, not {self.resnet_depths!r}")


class FrameEncoder(nn.Module):
    def __init__(self, config: MerlotConfig, options: BlockOptions) -> None:
        super().__init__()
        self.resnet = resnet(config.resnet_width, [int(depth) for depth in config.resnet_depths.split(",")])
        self.projection = linear(16 * config.resnet_width, config.width)
        self.places = learned(GRID, GRID, config.width)
        self.cls_tokens = learned(2, config.width)
        self.norm = nn.LayerNorm(config.width)
        self.stack = Transformer(config.width, config.depth, config.heads, options)

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """From uint8 [frames, 3, height, width]: the two [CLS] states, and a grid of one state a 32 x 32 square."""
        grid = self.projection(self.resnet(frames.to(self.places.dtype) / 255 - 0.5).permute(0, 2, 3, 1))
        count, lines, columns, _ = grid.shape
        tokens = torch.cat(
            [self.cls_tokens.expand(count, -1, -1), (grid + self.places[:lines, :columns]).flatten(1, 2)], 1
        )
        packed, lengths = PackedTokens.even(self.norm(tokens))
        states = self.stack(packed, plan_stack(lengths, packed.device)).view(tokens.shape)
        return states[:, :2], states[:, 2:].view(count, lines // 2, 2, columns // 2, 2, -1).mean((2, 4))


class WordEmbedding(nn.Module):
    """Each pass has positions and a norm of its own, over the one word table."""

    def __init__(self, config: MerlotConfig) -> None:
        super().__init__()
        self.places = learned(ROWS, config.width)
        self.norm = nn.LayerNorm(config.width)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, words: Tensor, text: Text) -> PackedTokens:
        return PackedTokens(self.dropout(self.norm(words + text.positions(self.places))), text.counts)


class Merlot(Model):
    name = "merlot"
    config_class = MerlotConfig
    reserved_ids = FIRST_WORD
    config: MerlotConfig

    def __init__(self, config: MerlotConfig | None = None) -> None:
        super().__init__()
        self.config = config = config or MerlotConfig()
        width = config.width
        options = BlockOptions(1e-5, config.dropout, config.drop_path)
        self.frame_encoder = FrameEncoder(config, options)
        self.joint = Transformer(width, config.depth, config.heads, options)
        self.frame_indices = word_table(ROWS, width)
        self.frame_norm = nn.LayerNorm(width)
        self.places = learned(GRID, GRID, width)
        self.cls_place = learned(1, width)
        self.words = word_table(config.vocabulary, width)
        self.joint_words = WordEmbedding(config)
        self.lone_words = WordEmbedding(config)

        self.frame_head = heads.two_layers(width, width, width)
        self.text_head = heads.two_layers(width, width, width)
        self.word_head = nn.Sequential(linear(width, width), nn.GELU(), nn.LayerNorm(width))
        self.word_bias = nn.Parameter(torch.zeros(config.vocabulary))
        self.text_frame_head = heads.two_layers(2 * width, width, 4)
        self.frame_frame_head = heads.two_layers(2 * width, width, 4)
        self.classifier = heads.two_layers(width, width // 2, config.outputs) if config.outputs else None

    def start(self) -> None:
        config = self.config
        shape = config.width, config.depth, config.heads
        source = config.joint_init
        if source == "auto":
            source = roberta.BASE if shape == roberta.BASE_SHAPE and config.tokenizer != HASHED else "none"
        if source.lower() not in ("", "none"):
            ids = self.tokenizer.ids() | {"<mask>": MASK, "<s>": START, "</s>": END}
            roberta.fill(self.state_dict(), source, shape, ids)

    def set_activation_checkpointing(self, enabled: bool = True) -> None:
        super().set_activation_checkpointing(enabled)
        self.frame_encoder.resnet.activation_checkpointing = enabled

    def read_alone(self, text: Text) -> tuple[Tensor, Tensor]:
        """The text-only pass: each segment's first state, and the attention that each token received."""
        tokens, lengths = self.lone_words(text.look_up(self.words).tokens, text)
        attend = AttentionReceived(Padding.of_lengths(lengths, tokens.device))
        plan = plan_stack(lengths, tokens.device, text.ids[text.present] == START)
        states = self.joint(tokens, plan, attend)
        return states, attend.padding.pack(attend.totals)

    def frame_tokens(self, cls_states: Tensor, grid: Tensor, indices: Tensor) -> Tensor:
        """[frames, tokens, width] for the joint encoder. `indices`, on the host, say when each frame was shown."""
        tokens = [
            cls_states[:, :1] + self.cls_place,
            (grid + self.places[: grid.shape[1], : grid.shape[2]]).flatten(1, 2),
        ]
        return self.frame_norm(torch.cat(tokens, 1) + self.frame_indices(ops.to_device(indices, grid.device))[:, None])

    def word_logits(self, states: Tensor) -> Tensor:
        return F.linear(self.word_head(states), self.words.weight, self.word_bias)

    def embed(self, video: Tensor, frame_counts: Tensor, text: Text, owners: Tensor) -> Tensor:
        """The state of START in each row of `text`, read with the frames of the clip that `owners` names for it.

        `video` is uint8 [clips, frames, 3, height, width]; the rest is on the host.
        """
        clips, frames = video.shape[:2]
        cls_states, grid = self.frame_encoder(video.flatten(0, 1))
        frame_tokens = self.frame_tokens(cls_states, grid, torch.arange(frames).repeat(clips))
        per_frame = frame_tokens.shape[1]
        rows = leading_slots(frame_counts * per_frame, frames * per_frame)[owners]
        shown = frame_tokens.flatten(0, 1).index_select(0, ops.to_device(rows[rows >= 0], video.device))
        parts = [self.joint_words(text.look_up(self.words).tokens, text), PackedTokens(shown, (rows >= 0).sum(1))]
        tokens, plan = interleave(parts, read=[text.ids[text.present] == START, False])
        return self.joint(tokens, plan)

    def check_fits(self, clips: ClipSettings) -> None:
        if any(side % 32 or side > 16 * GRID for side in (clips.frame_height, clips.frame_width)):
            raise SettingError(f"MERLOT takes frames whose sides are multiples of 32, up to {16 * GRID}")
        most = min(ROWS // self.config.segment_tokens, SHUFFLED)
        if clips.num_frames > most:
            raise SettingError(f"this model has positions for {most} segments, not num_frames {clips.num_frames}")


class AttentionReceived:
    """Attention that also adds up, over layers and queries, the mean weight that the heads give each key."""

    def __init__(self, padding: Padding) -> None:
        self.padding = padding
        self.totals = torch.zeros(padding.present.shape, device=padding.present.device)

    def __call__(self, qkv: Tensor, cu_seqlens: Tensor, max_len: int) -> Tensor:
        self.record(self.padding.pad(qkv.detach()))
        return ops.attention(qkv, cu_seqlens, max_len)

    def record(self, padded: Tensor) -> None:
        weights = self.padding.weights(padded, padded.shape[-1] ** -0.5).mean(1)
        self.totals = self.totals + (weights * self.padding.present[..., None]).sum(1)
