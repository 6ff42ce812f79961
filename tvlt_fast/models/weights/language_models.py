"""Hugging Face's language models, as a start for VATT's word vectors and MERLOT's joint encoder."""

from pathlib import Path

import safetensors
import torch
from torch import Tensor

from ...errors import WeightsError
from . import hub

WORD_TABLES = ("word_embeddings.weight", "wte.weight")  # in BERT's family, and in GPT-2's


def file_of(source: str, name: str) -> Path:
    """`source` is a Hugging Face id or a folder."""
    folder = Path(source).expanduser()
    if not folder.exists():
        return hub.address_of(source).fetch(name)
    if not (folder / name).is_file():
        raise WeightsError(f"{source} is not a folder with a {name}")
    return folder / name


def read_tensors(source: str, endings: tuple[str, ...] = ("",)) -> dict[str, Tensor]:
    path = file_of(source, "model.safetensors")
    try:
        with safetensors.safe_open(path, "pt") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names if name.endswith(endings)}
    except (OSError, safetensors.SafetensorError) as error:
        raise WeightsError(f"{path} is damaged or is not a file of weights: {error}") from error


def word_vectors(source: str, width: int) -> Tensor:
    """The `width` leading principal components of the model's word table, with a mean square of 1."""
    tables = list(read_tensors(source, WORD_TABLES).values())
    if not tables:
        raise WeightsError(f"{source} has no table named {' or '.join(WORD_TABLES)}")
    table = tables[0].double()
    if width > table.shape[1]:
        raise WeightsError(f"{source} has word vectors of {table.shape[1]} numbers, and word_width is {width}")
    table = table - table.mean(0)
    axes = torch.linalg.eigh(table.T @ table).eigenvectors[:, -width:]
    axes = axes * axes.sum(0).sign()  # the solver may return either direction, and all ranks must agree
    vectors = table @ axes
    return (vectors / vectors.square().mean().sqrt()).float()
