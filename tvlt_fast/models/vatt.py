"""VATT: transformers on raw video, raw waveform and words, which meet in common spaces (Akbari et al., 2021)."""

import dataclasses
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tvlt_kernels as ops

from ..batch import Batch, ClipSettings
from ..errors import SettingError
from ..settings import setting
from . import heads
from .base import Model, StackConfig
from .padded import Padding
from .patches import Part, Patches, interleave, leading_slots, learned
from .text import Text, word_table
from .tokenizer import HASHED, read_word_vectors
from .transformer import Style, Transformer, linear

TUBELET, PATCH, AUDIO_PATCH = 4, 16, 128
MAX_WORDS, BUCKETS = 16, 32


@dataclasses.dataclass(frozen=True)
class VattConfig(StackConfig):
    shared_backbone: bool = setting(False, "run all three modalities through one transformer")
    text_width: int = setting(512, "the text encoder's width", low=1)
    text_depth: int = setting(6, "the text encoder's layers", low=1)
    text_heads: int = setting(8, "the text encoder's attention heads", low=1)
    max_frames: int = setting(32, "the most video frames that a clip may have", low=TUBELET)
    grid: int = setting(14, "the patches along each side of a frame", low=1)
    max_audio_steps: int = setting(1200, "the most audio patches that a clip may have", low=1)
    fine_width: int = setting(512, "of the space that video and audio share; video and text share half as many", low=2)
    tokenizer: str = setting(HASHED, "a Hugging Face id, a tokenizer.json, or 'hashed'")
    vocabulary: int = setting(65_536, "the rows of the word table", low=1)
    word_width: int = setting(300, "of the frozen word vectors", low=1)
    word_vectors: str = setting("", "a word2vec text file with the words and their vectors; else they are random")


class Tower(nn.Module):
    """What a modality has to itself around a transformer, which gives its aggregation token's state."""

    def __init__(self, inputs: int, tables: Sequence[int], config: VattConfig) -> None:
        super().__init__()
        self.projection, self.aggregate = linear(inputs, config.width), learned(config.width)
        self.tables, self.norm = (
            nn.ParameterList(learned(rows, config.width) for rows in tables),
            nn.LayerNorm(config.width, 1e-6),
        )
        self.before, self.after = (
            nn.Sequential(linear(config.width, config.width), nn.GELU()) if config.shared_backbone else nn.Identity()
            for _ in range(2)
        )
        self.dropout = nn.Dropout(config.dropout)
        nn.init.constant_(self.norm.weight, 0.1)  # at full size, positions would drown a quiet waveform

    def positions(self, slots: int) -> Tensor:
        """The sum of a row from each table. The norm applies to that alone."""
        total = self.tables[0][: slots // math.prod(map(len, self.tables[1:]))]
        for table in self.tables[1:]:
            total = (total[:, None] + table).flatten(0, 1)
        return self.norm(total)

    def embed(self, patches: Patches) -> Part:
        """Only the patches that DropToken keeps are read."""
        weight = self.projection.weight.view(-1, patches.source.shape[2], *patches.size)
        positions = self.positions(patches.ids.shape[1]) + self.projection.bias
        return Part(
            ops.patch_embedding(patches.source, patches.index, weight, positions, patches.heights), patches.counts
        )

    def forward(self, part: Part, stack: nn.Module) -> Tensor:
        tokens = Part(self.before(self.dropout(part.tokens)).to(self.aggregate.dtype), part.counts)
        state = stack(*interleave(Part.repeated(self.aggregate, len(part.counts)), tokens, read=[True, False]))
        return self.after(self.dropout(state))


class TextEncoder(nn.Module):
    """After T5: relative position biases, unscaled scores and no linear biases."""

    def __init__(self, config: VattConfig) -> None:
        super().__init__()
        self.aggregate, self.projection = (
            learned(config.word_width),
            linear(config.word_width, config.text_width, False),
        )
        self.biases = learned(BUCKETS, config.text_heads)
        style = Style(dropout=config.dropout, input_biases=False, output_biases=False, rms_norm=True)
        self.stack = Transformer(config.text_width, config.text_depth, config.text_heads, style)
        for block in self.stack.blocks:  # small queries stand in for the missing scale at the start
            block.get_parameter("qkv.weight").data[: config.text_width] *= (
                config.text_width / config.text_heads
            ) ** -0.5

    def forward(self, words: Part) -> Tensor:
        tokens, lengths, wanted = interleave(
            Part.repeated(self.aggregate, len(words.counts)), words, read=[True, False]
        )
        padding = Padding(lengths, tokens.device)
        buckets = ops.to_device(relative_buckets(padding.present.shape[1]), tokens.device)
        bias = F.embedding(buckets, self.biases).permute(2, 0, 1)

        def attend(qkv: Tensor, *_packing: object) -> Tensor:
            padded = padding.pad(qkv)
            weights = padding.weights(padded, 1.0, bias).to(qkv.dtype)
            return padding.pack(torch.einsum("shqk,skhd->sqhd", weights, padded[:, :, 2]))

        return self.stack(F.gelu(self.projection(tokens)).to(tokens.dtype), lengths, wanted, attend)


def relative_buckets(length: int) -> Tensor:
    """[queries, keys]: exact up to 7 places away, then logarithmic, and apart for each direction."""
    offsets = torch.arange(length) - torch.arange(length)[:, None]
    far = (8 + 8 * (offsets.abs().clamp(min=8) / 8).log() / math.log(8)).long().clamp(max=15)
    return 16 * (offsets > 0) + offsets.abs().where(offsets.abs() < 8, far)


class Vatt(Model):
    name, config_class = "vatt", VattConfig
    config: VattConfig

    def __init__(self, config: VattConfig | None = None) -> None:
        super().__init__()
        self.config = config = config or VattConfig()
        self.video = Tower(TUBELET * 3 * PATCH**2, (config.max_frames // TUBELET, config.grid, config.grid), config)
        self.audio = Tower(AUDIO_PATCH, (config.max_audio_steps,), config)
        self.words = word_table(config.vocabulary, config.word_width, std=1.0).requires_grad_(False)
        self.text = Tower(config.word_width, (MAX_WORDS,), config) if config.shared_backbone else TextEncoder(config)
        sizes = config.width, config.depth, config.heads, Style(dropout=config.dropout)
        self.stacks = nn.ModuleList(Transformer(*sizes) for _ in range(1 if config.shared_backbone else 2))

        fine, coarse = config.fine_width, config.fine_width // 2
        self.video_to_fine = nn.Sequential(*_normed(config.width, fine), nn.ReLU(), *_normed(fine, fine))
        self.fine_to_coarse = nn.Sequential(nn.ReLU(), *_normed(fine, coarse))
        self.audio_to_fine = linear(config.width, fine)
        self.text_to_coarse = linear(config.width if config.shared_backbone else config.text_width, coarse)
        self.classifier = (
            heads.one_layer(config.width, config.outputs, 0.5 if config.dropout else 0.0) if config.outputs else None
        )

    def start(self) -> None:
        if self.config.word_vectors:
            self._stored_tokenizer = read_word_vectors(self.config.word_vectors, self.words.weight.data)

    def tubelets(self, batch: Batch) -> Patches:
        """Four frames are read as one of twelve channels. An image makes one layer of tubelets."""
        source = batch.own_video().unflatten(1, (-1, TUBELET)).flatten(2, 3)
        counts = (torch.tensor(batch.frame_counts[: len(source)]) + TUBELET - 1) // TUBELET * self.config.grid**2
        return Patches(source, (PATCH, PATCH), None, leading_slots(counts, source.shape[1] * self.config.grid**2))

    def audio_patches(self, batch: Batch) -> Patches:
        steps = (torch.tensor([clip.samples for clip in batch.clips]) + AUDIO_PATCH - 1) // AUDIO_PATCH
        slots = max(int(steps.max()), 1)
        source = F.pad(batch.waveforms, (0, slots * AUDIO_PATCH - batch.waveforms.shape[1]))
        return Patches(source.view(-1, 1, 1, slots, AUDIO_PATCH), (1, AUDIO_PATCH), None, leading_slots(steps, slots))

    def encode_video(self, tubelets: Patches) -> Tensor:
        return self.video(self.video.embed(tubelets), self.stacks[0])

    def encode_audio(self, patches: Patches) -> Tensor:
        """In the fine space."""
        return self.audio_to_fine(self.audio(self.audio.embed(patches), self.stacks[-1]))

    def encode_text(self, sentences: Sequence[str]) -> Tensor:
        """In the coarse space."""
        text = Text.of([self.tokenizer.encode(each)[:MAX_WORDS] for each in sentences])
        words = text.look_up(self.words)
        if not isinstance(self.text, Tower):
            return self.text_to_coarse(self.text(words))
        tokens = self.text.projection(words.tokens) + text.positions(self.text.positions(MAX_WORDS))
        return self.text_to_coarse(self.text(Part(tokens, words.counts), self.stacks[0]))

    def embed_clips(self, batch: Batch) -> Tensor:
        return self.encode_video(self.tubelets(batch))

    def check_fits(self, clips: ClipSettings) -> None:
        config, side = self.config, self.config.grid * PATCH
        if (clips.frame_height, clips.frame_width) != (side, side):
            raise SettingError(f"with grid {config.grid}, VATT takes frames of {side} x {side}")
        if clips.num_frames % TUBELET or clips.num_frames > config.max_frames:
            raise SettingError(
                f"num_frames must be a multiple of {TUBELET}, and at most max_frames, {config.max_frames}"
            )
        if round(clips.window_seconds * clips.sample_rate) > (most := config.max_audio_steps * AUDIO_PATCH):
            raise SettingError(f"the window is too long: this model has positions for {most} samples at sample_rate")


def _normed(inputs: int, outputs: int) -> tuple[nn.Module, nn.Module]:
    return linear(inputs, outputs, False), nn.BatchNorm1d(outputs)
