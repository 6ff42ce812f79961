"""Where in a waveform something can be heard."""

import auditok
import numpy as np

from .sound import SAMPLE_RATE


def speech_spans(waveform: np.ndarray, rate: int = SAMPLE_RATE) -> list[tuple[float, float]]:
    """(start, end) in seconds, by auditok's defaults: 50 ms windows above 50 dB on the 16-bit scale, which is
    40 dB below full scale; spans last at least 0.2 s and bridge pauses of up to 0.3 s.
    """
    samples = (waveform - waveform.mean()).astype(np.float32).tobytes()
    regions = auditok.split(samples, sampling_rate=rate, sample_width=4, channels=1)
    return [(region.start, region.end) for region in regions]  # type: ignore[attr-defined, misc]
