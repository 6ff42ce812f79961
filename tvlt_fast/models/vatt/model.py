"""VATT: transformers on raw video, raw waveform and words, which meet in common spaces (Akbari et al., 2021)."""

import torch.nn.functional as F
from torch import Tensor, nn

import tvlt_kernels as ops
from tvlt_kernels import Lengths

from ...batch import ClipSettings
from ...errors import SettingError, WeightsError
from .. import heads
from ..base import Model
from ..layers import linear
from ..packing import PackedTokens
from ..patches import Patches, leading_slots
from ..text import Text, word_table
from ..tokenizer import HASHED, read_word_vectors
from ..transformer import BlockOptions, Transformer
from ..weights.language_models import word_vectors
from .config import AUDIO_PATCH, MAX_WORDS, PATCH, TUBELET, VattConfig
from .layers import TextEncoder, Tower


class Vatt(Model):
    name = "vatt"
    config_class = VattConfig
    config: VattConfig

    def __init__(self, config: VattConfig | None = None) -> None:
        super().__init__()
        self.config = config = config or VattConfig()
        self.video = Tower(TUBELET * 3 * PATCH**2, (config.max_frames // TUBELET, config.grid, config.grid), config)
        audio = config.of_audio()
        self.audio = Tower(AUDIO_PATCH, (config.max_audio_steps,), audio)
        self.words = word_table(config.vocabulary, config.word_width, std=1.0).requires_grad_(False)
        self.text = Tower(config.word_width, (MAX_WORDS,), config) if config.shared_backbone else TextEncoder(config)
        options = BlockOptions(dropout=config.dropout, drop_path=config.drop_path)
        sizes = [config] if config.shared_backbone else [config, audio]
        self.stacks = nn.ModuleList(Transformer(size.width, size.depth, size.heads, options) for size in sizes)

        fine = config.fine_width
        coarse = config.fine_width // 2
        self.video_to_fine = _normed(config.width, fine) + nn.Sequential(nn.ReLU()) + _normed(fine, fine)
        self.fine_to_coarse = nn.Sequential(nn.ReLU()) + _normed(fine, coarse)
        self.audio_to_fine = linear(audio.width, fine)
        self.text_to_coarse = linear(config.width if config.shared_backbone else config.text_width, coarse)
        self.classifier = (
            heads.one_layer(config.width, config.outputs, 0.5 if config.dropout else 0.0) if config.outputs else None
        )

    def start(self) -> None:
        config = self.config
        if config.word_vectors == "random":
            return
        if config.word_vectors:
            self._stored_tokenizer = read_word_vectors(config.word_vectors, self.words.weight.data)
        elif config.tokenizer != HASHED:
            self._take_tokenizers_vectors()

    def _take_tokenizers_vectors(self) -> None:
        name = self.config.tokenizer
        rows = len(self.tokenizer.ids())
        try:
            vectors = word_vectors(name, self.config.word_width)
            if len(vectors) < rows:
                raise WeightsError(f"it has {rows} tokens and {len(vectors)} vectors")
        except WeightsError as error:
            advice = "set word_vectors to a word2vec text file, or to random"
            raise WeightsError(f"the tokenizer {name} gives no word vectors ({error}); {advice}") from error
        self.words.weight.data[:rows] = vectors[:rows]

    def embed(self, video: Tensor, frame_counts: Lengths | None = None) -> Tensor:
        """From uint8 [clips, frames, 3, height, width] to [clips, width]."""
        return self.encode_video(self.tubelets(video, frame_counts))

    def tubelets(self, video: Tensor, frame_counts: Lengths | None = None) -> Patches:
        """Four frames are read as one of twelve channels. An image, shown throughout, makes one layer of tubelets."""
        clips, frames = video.shape[:2]
        frame_counts = [frames] * clips if frame_counts is None else frame_counts
        layers = (ops.host_lengths("frame_counts", frame_counts, clips, 0, frames) + TUBELET - 1) // TUBELET
        source = video.unflatten(1, (-1, TUBELET)).flatten(2, 3)
        per_layer = self.config.grid**2
        return Patches(source, (PATCH, PATCH), None, leading_slots(layers * per_layer, source.shape[1] * per_layer))

    def audio_patches(self, waveforms: Tensor, samples: Lengths) -> Patches:
        clips, longest = waveforms.shape
        steps = (ops.host_lengths("samples", samples, clips, 0, longest) + AUDIO_PATCH - 1) // AUDIO_PATCH
        slots = max(int(steps.max()), 1)
        source = F.pad(waveforms, (0, slots * AUDIO_PATCH - longest))
        return Patches(source.view(-1, 1, 1, slots, AUDIO_PATCH), (1, AUDIO_PATCH), None, leading_slots(steps, slots))

    def encode_video(self, tubelets: Patches) -> Tensor:
        return self.video(self.video.embed(tubelets), self.stacks[0])

    def encode_audio(self, patches: Patches) -> Tensor:
        """In the fine space."""
        return self.audio_to_fine(self.audio(self.audio.embed(patches), self.stacks[-1]))

    def encode_text(self, text: Text) -> Tensor:
        """In the coarse space, from at most MAX_WORDS words each."""
        words = text.look_up(self.words)
        if not isinstance(self.text, Tower):
            return self.text_to_coarse(self.text(words))
        tokens = self.text.projection(words.tokens) + text.positions(self.text.positions(MAX_WORDS))
        return self.text_to_coarse(self.text(PackedTokens(tokens, words.counts), self.stacks[0]))

    def check_fits(self, clips: ClipSettings) -> None:
        config = self.config
        side = config.grid * PATCH
        if (clips.frame_height, clips.frame_width) != (side, side):
            raise SettingError(f"with grid {config.grid}, VATT takes frames of {side} x {side}")
        if clips.num_frames % TUBELET or clips.num_frames > config.max_frames:
            raise SettingError(
                f"num_frames must be a multiple of {TUBELET}, and at most max_frames, {config.max_frames}"
            )
        most = config.max_audio_steps * AUDIO_PATCH
        if round(clips.window_seconds * clips.sample_rate) > most:
            raise SettingError(f"the window is too long: this model has positions for {most} samples at sample_rate")


def _normed(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(linear(inputs, outputs, False), nn.BatchNorm1d(outputs))
