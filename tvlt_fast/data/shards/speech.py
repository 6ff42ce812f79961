"""`prepare --speak` and `--transcribe`: text to speech with Piper, and speech to text with Whisper."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch

from ...errors import SettingError
from ...media.captions import Cue
from ...media.container import Container
from ...media.segment import consecutive_windows
from ...media.sound import SAMPLE_RATE, mono, read_waveform
from ...media.speech import speech_spans

WHISPER_RATE, WHISPER_SECONDS = 16_000, 30
_INSTALL = 'pip install -e ".[speech]"'


class Speaker:
    """Speaks text in a Piper `voice`: an .onnx file, or a name such as en_US-ljspeech-medium."""

    def __init__(self, voice: str) -> None:
        self.name = voice
        try:
            self._model, self._config = (
                voice + suffix if voice.endswith(".onnx") else _download(voice, suffix) for suffix in ("", ".json")
            )
            self._load()  # now, to fail early; each worker then loads its own, as threads do not survive a fork
        except ImportError as error:
            raise SettingError(f"--speak needs Piper: {_INSTALL}") from error
        except Exception as error:  # the hub and ONNX Runtime each have their own kinds
            raise SettingError(f"the voice {voice} cannot be loaded: {error}") from error

    def speak(self, text: str) -> np.ndarray:
        """Return mono sound at 44.1 kHz, which is empty if the text has nothing to pronounce."""
        sentences = list(self._voice.synthesize(text.replace("[[", "[ [")))  # Piper takes [[ ]] for phonemes
        if not sentences:
            return np.zeros(0, np.float32)
        samples = np.concatenate([sentence.audio_float_array for sentence in sentences])
        frame = av.AudioFrame.from_ndarray(0.8 * samples[None].astype(np.float32), "flt", "mono")
        frame.sample_rate = sentences[0].sample_rate
        return mono(frame, SAMPLE_RATE)

    @functools.cached_property
    def _voice(self) -> Any:
        return self._load()

    def _load(self) -> Any:
        from piper import PiperVoice

        return PiperVoice.load(self._model, self._config)


def _download(voice: str, suffix: str) -> str:
    import huggingface_hub

    parts = re.fullmatch(r"(([a-z]+)_[A-Z]+)-(\w+)-(\w+)", voice)
    if not parts:
        raise ValueError("it is neither an .onnx file nor a name such as en_US-ljspeech-medium")
    locale, language, speaker, quality = parts.groups()
    return huggingface_hub.hf_hub_download(
        "rhasspy/piper-voices", f"{language}/{locale}/{speaker}/{quality}/{voice}.onnx{suffix}"
    )


class Transcriber:
    """Transcribes speech with a Whisper `model`, given as a Hugging Face id or a folder."""

    def __init__(self, model: str, device: torch.device) -> None:
        self.name = model
        try:
            import transformers

            self._pipeline = transformers.pipeline("automatic-speech-recognition", model, device=device)
        except ImportError as error:
            raise SettingError(f"--transcribe needs transformers: {_INSTALL}") from error
        except (OSError, ValueError) as error:
            raise SettingError(f"the recogniser {model} cannot be loaded: {error}") from error
        if self._pipeline.model.config.model_type != "whisper":
            raise SettingError(f"{model} is not a Whisper model")

    def cues(self, path: Path, progress: Callable[[], None] = lambda: None) -> list[Cue]:
        cues: list[Cue] = []
        with Container(path) as file:
            for start, end in consecutive_windows(0, file.sound_duration, WHISPER_SECONDS) if file.audio else []:
                heard = self.listen(read_waveform(file, start, end, WHISPER_RATE))
                cues += [Cue(start + cue.start, start + cue.end, cue.text) for cue in heard]
                progress()
        return cues

    def listen(self, waveform: np.ndarray) -> list[Cue]:
        """Transcribe up to 30 s at 16 kHz."""
        if not speech_spans(
            waveform / max(np.abs(waveform).max(), 1e-2), WHISPER_RATE
        ):  # Whisper invents words for silence
            return []
        seconds = len(waveform) / WHISPER_RATE
        cues = []
        for piece in self._pipeline(waveform, return_timestamps=True, generate_kwargs={"num_beams": 1})["chunks"]:
            start, end = piece["timestamp"]
            cues.append(Cue(min(start or 0.0, seconds), min(end or seconds, seconds), piece["text"].strip()))
        return [cue for cue in cues if cue.text]
