"""Tile sizes for each kernel. The first of each list is the default; `tvlt-fast tune` times the others.

Hopper has its own table. Every other card gets the sm_86 one, whose shared memory is the smallest.
All are compiled in CI to fit without spills. None has been timed yet, so all face the trial on first use.
"""

from ..device_code.launch import power_of_two_above
from .op import Variant

Tile = dict[str, int]


def _tiles(names: str, *rows: tuple[int, ...]) -> list[Tile]:
    return [dict(zip([*names.split(), "num_warps", "num_stages"], row, strict=True)) for row in rows]


def _attention(variant: Variant, hopper: bool) -> dict[str, list[Tile]]:
    small_heads = variant[0] <= 32
    if hopper:
        forward = [(128, 64, 8, 3), (64, 64, 4, 3), (128, 128, 8, 3), (64, 128, 4, 3)]
        queries = [(128, 64, 8, 3), (64, 64, 4, 3), (128, 32, 4, 3)]
        keys = [(64, 64, 0, 4, 3), (64, 128, 0, 8, 3), (32, 128, 0, 8, 3), (64, 128, 1, 8, 2)]
    elif small_heads:
        forward = [(128, 64, 4, 3), (64, 64, 4, 3), (64, 128, 4, 3), (128, 32, 4, 3)]
        queries = [(128, 32, 4, 3), (64, 64, 4, 3), (128, 64, 8, 3)]
        keys = [(32, 128, 0, 4, 3), (64, 64, 0, 4, 3), (64, 128, 0, 8, 3), (64, 128, 1, 8, 2)]
    else:
        forward = [(128, 32, 4, 3), (64, 64, 4, 3), (128, 64, 8, 3), (64, 32, 4, 3)]
        queries = [(128, 32, 8, 3), (64, 64, 4, 3), (64, 32, 4, 3)]
        keys = [(32, 64, 0, 4, 3), (32, 128, 0, 8, 3), (16, 64, 0, 4, 3), (32, 128, 1, 8, 2)]
    return {
        "forward": _tiles("QUERIES KEYS", *forward),
        "key_gradient": _tiles("QUERIES KEYS ONE_PASS", *keys),
        "query_gradient": _tiles("QUERIES KEYS", *queries),
    }


def _mlp(_variant: Variant, hopper: bool) -> dict[str, list[Tile]]:
    # The epilogue is long for so shallow a product; with two blocks a processor, one's hides behind the other's.
    if hopper:
        forward = [(128, 128, 64, 8, 3), (128, 128, 64, 4, 3), (128, 256, 64, 8, 3), (64, 128, 64, 4, 4)]
        backward = [(128, 128, 64, 8, 3), (64, 128, 64, 4, 4), (128, 64, 64, 4, 3)]
    else:
        forward = [(128, 128, 32, 4, 3), (128, 128, 32, 8, 4), (128, 128, 64, 4, 3), (128, 64, 32, 4, 4)]
        backward = [(64, 128, 32, 4, 4), (128, 128, 32, 8, 3), (128, 64, 32, 4, 4)]
    return {"forward": _tiles("ROWS COLUMNS DEPTH", *forward), "backward": _tiles("ROWS COLUMNS DEPTH", *backward)}


def _add_layer_norm(variant: Variant, _hopper: bool) -> dict[str, list[Tile]]:
    columns = power_of_two_above(variant[0])
    warps, rows = min(max(columns // 256, 1), 16), max(256 // columns, 1)  # eight values a thread
    return {
        "forward": _tiles("ROWS", (2 * rows, warps, 1), (rows, warps, 1), (rows, max(warps // 2, 1), 1)),
        "backward": _tiles("ROWS STEPS", (2 * rows, 16, warps, 1), (rows, 32, warps, 1), (rows, 64, warps, 3)),
    }


def _patch_embedding(_variant: Variant, _hopper: bool) -> dict[str, list[Tile]]:
    return {
        "forward": _tiles("ROWS COLUMNS DEPTH", (128, 128, 32, 8, 3), (64, 128, 32, 4, 3), (64, 256, 32, 8, 3)),
        "backward": _tiles("ROWS COLUMNS", (16, 128, 4, 1), (8, 256, 4, 1)),
    }


def _masked_mse(_variant: Variant, _hopper: bool) -> dict[str, list[Tile]]:
    tiles = _tiles("ROWS COLUMNS", (16, 256, 4, 1), (8, 256, 4, 1), (32, 256, 8, 1))
    return {"forward": tiles, "backward": tiles}


def _unmask(_variant: Variant, _hopper: bool) -> dict[str, list[Tile]]:
    tiles = _tiles("CLIPS COLUMNS", (4, 512, 4, 1), (8, 256, 4, 1), (8, 512, 4, 1))
    return {"forward": tiles, "backward": tiles}


_TABLES = {
    "add_layer_norm": _add_layer_norm,
    "attention": _attention,
    "log_mel": lambda _variant, _hopper: {},  # CUDA, with one fixed layout
    "masked_mse": _masked_mse,
    "mlp": _mlp,
    "patch_embedding": _patch_embedding,
    "unmask": _unmask,
}


def candidate_tiles(op: str, variant: Variant, architecture: int) -> dict[str, list[Tile]]:
    """For each of the op's kernels, the tiles worth trying on `architecture` (86 for sm_86)."""
    return _TABLES[op](variant, architecture == 90)


def default_tiles(op: str, variant: Variant, architecture: int) -> dict[str, Tile]:
    return {kernel: tiles[0] for kernel, tiles in candidate_tiles(op, variant, architecture).items()}
