"""HDR and wide-gamut colours as an ordinary screen shows them: SDR with BT.709's primaries."""

import functools

import numpy as np

PQ = 16  # FFmpeg's numbers for transfer functions, which are those of ITU-T H.273
HLG = 18
BT709 = ((0.64, 0.33), (0.3, 0.6), (0.15, 0.06))
DISPLAY_P3 = ((0.68, 0.32), (0.265, 0.69), (0.15, 0.06))
WIDE_PRIMARIES = {9: ((0.708, 0.292), (0.17, 0.797), (0.131, 0.046)), 11: DISPLAY_P3, 12: DISPLAY_P3}
D65 = (0.3127, 0.329)

WHITE_NITS = 203  # where ITU-R BT.2408 puts SDR's white in HDR
HLG_PEAK_NITS = 1000
HLG_SYSTEM_GAMMA = 1.2
SDR_GAMMA = 2.4
KNEE = 0.6  # of white; darker colours are kept as they are, and all brighter ones share what is left


def needs_mapping(transfer: int, primaries: int) -> bool:
    return transfer in (PQ, HLG) or primaries in WIDE_PRIMARIES


def to_sdr(rgb: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Map uint16 [..., 3] to uint8 SDR. The curve is fixed, so a colour does not depend on its frame or clip."""
    is_hdr = transfer in (PQ, HLG)
    is_untagged_hdr = is_hdr and primaries == 2
    own_primaries = WIDE_PRIMARIES.get(9 if is_untagged_hdr else primaries, BT709)
    light = _light_table(transfer)[rgb]
    if transfer == HLG:
        luminance = light @ _to_xyz(own_primaries)[1]
        light *= (HLG_PEAK_NITS / WHITE_NITS * luminance ** (HLG_SYSTEM_GAMMA - 1))[..., None]
    light = np.maximum(light @ (np.linalg.inv(_to_xyz(BT709)) @ _to_xyz(own_primaries)).T, 0)
    if is_hdr:
        peak = np.maximum(light.max(-1, keepdims=True), KNEE)  # one factor for all three keeps the hue
        excess = (peak - KNEE) / (1 - KNEE)
        light *= (KNEE + (1 - KNEE) * excess / (1 + excess)) / peak
    return (255 * np.minimum(light, 1) ** (1 / SDR_GAMMA) + 0.5).astype(np.uint8)


@functools.cache
def _light_table(transfer: int) -> np.ndarray:
    """For each 16-bit level, by ITU-R BT.2100: the scene's light for HLG, and else the screen's, with white at 1."""
    level = np.linspace(0, 1, 2**16)
    if transfer == PQ:
        root = level ** (1 / 78.84375)
        nits = 10_000 * (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
        light = nits / WHITE_NITS
    elif transfer == HLG:
        light = np.where(level <= 0.5, level**2 / 3, (np.exp((level - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    else:
        light = level**SDR_GAMMA
    return light.astype(np.float32)


@functools.cache
def _to_xyz(primaries: tuple[tuple[float, float], ...]) -> np.ndarray:
    columns = np.array([(x / y, 1, (1 - x - y) / y) for x, y in (*primaries, D65)]).T
    colours = columns[:, :3]
    return (colours * np.linalg.solve(colours, columns[:, 3])).astype(np.float32)
