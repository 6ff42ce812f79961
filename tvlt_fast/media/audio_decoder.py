"""An audio decoder in the state of a file that was just opened, which flushing a used one does not give."""

from fractions import Fraction
from typing import Any

import av

# These skip their encoder's delay only once, and some fill bands with noise from a generator that is never reset.
STATEFUL_CODECS = ("aac", "aac_latm", "ac3", "eac3", "mp2", "mp3", "opus", "vorbis")


def renewed(decoder: Any, time_base: Fraction) -> Any:
    if not decoder.is_open or decoder.codec.canonical_name not in STATEFUL_CODECS:
        decoder.flush_buffers()
        return decoder
    fresh: Any = av.CodecContext.create(decoder.name, "r")
    fresh.extradata = decoder.extradata
    fresh.sample_rate = decoder.sample_rate
    fresh.layout = decoder.layout
    fresh.options = {"delay": str(decoder.delay), "pkt_timebase": str(time_base)}  # PyAV has no setters for these
    return fresh
