import dataclasses

import tvlt_kernels as ops

from ...errors import SettingError
from ...settings import setting
from ..base import StackConfig
from ..layers import LEARNED_STD

AUDIO_PATCHES = ("16x16", "8x32", "4x64", "2x128")  # each has 256 values, so all give as many tokens a second


@dataclasses.dataclass(frozen=True)
class TvltConfig(StackConfig):
    separate_encoders: bool = setting(False, "give each modality an encoder of its own, and then fuse them")
    fusion_depth: int = setting(2, "the layers that fuse separate encoders", low=1)
    decoder_width: int = setting(512, "the decoder's width", low=1)
    decoder_depth: int = setting(8, "the decoder's layers; 0 for no decoder")
    decoder_heads: int = setting(16, "the decoder's attention heads", low=1)
    joint_decoding: bool = setting(False, "decode audio and video as one sequence")
    audio_patch: str = setting("16x16", "an audio patch's Mel frames x bands", choices=AUDIO_PATCHES)
    max_frames: int = setting(64, "the most video frames that a clip may have", low=1)
    max_audio_steps: int = setting(1020, "the most audio patches along time that a clip may have", low=1)
    language: str = setting("audio", "text makes the text-based counterpart", choices=("audio", "text"))
    tokenizer: str = setting("google-bert/bert-base-uncased", "a Hugging Face id, a tokenizer.json, or 'hashed'")
    vocabulary: int = setting(30_522, "the rows of the word table", low=1)
    max_text_tokens: int = setting(40, "where text is cut, special tokens included", low=3)
    classifier_pooler: bool = setting(True, "start the classifier with a dense layer and tanh, as the authors do")
    linear_classifier: bool = setting(False, "make the classifier one linear layer, as a linear probe has")
    ranking_head: bool = setting(False, "have a second matching head, as the released retrieval weights do")
    pooling: str = setting(
        "cls", "what the classifier reads: [CLS], or the mean of each modality's mean", choices=("cls", "mean")
    )
    motion_gain: float = setting(1.0, "the most by which a nearly still clip's changes are magnified", low=1, high=100)
    contrastive_width: int = setting(0, "the width of the space that sound and frames share; 0 for no contrastive head")
    activation: str = setting("gelu", "that of the encoder's MLPs", choices=tuple(ops.ACTIVATIONS))
    position_std: float = setting(LEARNED_STD, "the deviation of the position embeddings in a random start")
    merge_threshold: float = setting(
        0.0, "merge video patches that change by at most so many grey levels, such as 6; 0 for off", high=255
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.decoder_width % self.decoder_heads:
            raise SettingError("decoder_width must be a multiple of decoder_heads")

    @property
    def audio_patch_size(self) -> tuple[int, int]:
        frames, bands = self.audio_patch.split("x")
        return int(frames), int(bands)
