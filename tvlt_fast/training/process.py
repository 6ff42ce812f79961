"""What training borrows from the process, and gives back: torch's generators and its thread count."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def borrowed_for(device: torch.device) -> Iterator[None]:
    threads = torch.get_num_threads()
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        try:
            limit_host_threads(device)
            yield
        finally:
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)


def limit_host_threads(device: torch.device) -> None:
    """Use one thread beside a GPU: the host only plans, and waking a pool for each small op can outlast the step."""
    if device.type == "cuda":
        torch.set_num_threads(1)


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the host and this device. `torch.manual_seed` would touch the other GPUs too."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
