"""The variables by which torchrun, or a launcher like it, gives a process its place in a job. This needs no torch.

Shells, notebooks and clusters leave some of them set by accident, so they count only if all are there.
"""

import logging
import os

from .errors import RunError

JOB_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def number(name: str, in_group: bool = False) -> int | None:
    """Read a variable such as LOCAL_RANK. Returns None if it is not set, or this process is in no job or group."""
    if (_missing() and not in_group) or not os.environ.get(name):
        return None
    if not os.environ[name].isdecimal():
        raise RunError(f"{name} must be a whole number, not {os.environ[name]!r}; unset it, or start with torchrun")
    return int(os.environ[name])


def is_main() -> bool:
    """Return whether this process prints the results."""
    return not number("RANK") or number("WORLD_SIZE") == 1


def world_size() -> int:
    size = number("WORLD_SIZE") or 1
    if size > 1 and (number("RANK") or 0) >= size:
        raise RunError(f"RANK is {number('RANK')}, but WORLD_SIZE is only {size}; unset them, or start with torchrun")
    if _missing() and os.environ.get("WORLD_SIZE", "1") not in ("", "1"):
        logging.getLogger("tvlt_fast").warning(
            "Running as one process: WORLD_SIZE is set, but not %s. For several GPUs, start with torchrun",
            ", ".join(_missing()),
        )
    return size


def _missing() -> list[str]:
    return [name for name in JOB_VARIABLES if not os.environ.get(name)]
