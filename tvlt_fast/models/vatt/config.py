import dataclasses

from ...settings import setting
from ..base import DropoutConfig

TUBELET = 4  # frames
PATCH = 16  # pixels
AUDIO_PATCH = 128  # samples
MAX_WORDS = 16
WORD_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@dataclasses.dataclass(frozen=True)
class VattConfig(DropoutConfig):
    shared_backbone: bool = setting(False, "run all three modalities through one transformer")
    base_audio: bool = setting(False, "keep the audio tower at base size where the video's is wider")
    text_width: int = setting(512, "the text encoder's width", low=1)
    text_depth: int = setting(6, "the text encoder's layers", low=1)
    text_heads: int = setting(8, "the text encoder's attention heads", low=1)
    max_frames: int = setting(32, "the most video frames that a clip may have", low=TUBELET)
    grid: int = setting(14, "the patches along each side of a frame", low=1)
    max_audio_steps: int = setting(1200, "the most audio patches that a clip may have", low=1)
    fine_width: int = setting(512, "of the space that video and audio share; video and text share half as many", low=2)
    tokenizer: str = setting(WORD_MODEL, "a Hugging Face id, a tokenizer.json, or 'hashed'")
    vocabulary: int = setting(65_536, "the rows of the word table", low=1)
    word_width: int = setting(300, "of the frozen word vectors", low=1)
    word_vectors: str = setting("", "a word2vec text file, or 'random'; else those of the tokenizer's own model")

    def of_audio(self) -> "VattConfig":
        """With the audio tower's width, depth and heads."""
        base = VattConfig()
        if self.base_audio and not self.shared_backbone and self.width > base.width:
            return dataclasses.replace(self, width=base.width, depth=base.depth, heads=base.heads)
        return self
