"""Finding, reading and writing weights. formats.py translates other projects' names to ours."""

import collections
import contextlib
import dataclasses
import json
import logging
import math
import pickle
import re
from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from ... import files
from ...errors import WeightsError
from . import checksums, formats, hub, image_models

FORMAT_VERSION = 1
CONFIG_FILE = "config.json"
TENSOR_FILE = "model.safetensors"
RECIPE_KEY = "tvlt_fast_recipe"  # in the settings of an export
CHECKPOINTS = "checkpoints"
TOKENIZER_FILE = "tokenizer.json"
TRAINER_FILE = "training_args.bin"  # which transformers' Trainer writes
INDEX_SUFFIX = ".index.json"  # of a file that lists the parts into which large weights are split
FOLDER_TENSOR_FILES = tuple(name + end for name in (TENSOR_FILE, "pytorch_model.bin") for end in ("", INDEX_SUFFIX))
PATH_FIELDS = ("init", "labels_file", "web_text", "tokenizer", "word_vectors")  # the settings that may name a file

logger = logging.getLogger("tvlt_fast")


@dataclasses.dataclass(frozen=True)
class Stored:
    source: str
    config: dict[str, Any]  # fields of the model's configuration
    tensors: dict[str, Tensor]  # under our names where they have one
    document: dict[str, Any]  # our config.json; for other formats, just the labels and any recipe
    model: str = "tvlt"
    tokenizer: str | None = None  # the text of tokenizer.json
    derived: tuple[str, ...] = ()  # those of `tensors` that the source lacks, and that were made from others

    @property
    def has_own_inputs(self) -> bool:
        """Whether these are the authors' TVLT or a trained classifier, whose inputs and pooling should stay."""
        is_authors = "format" not in self.document and "video_embedding.positions.time" in self.tensors
        return is_authors or "classifier.out.weight" in self.tensors


@dataclasses.dataclass(frozen=True)
class LoadReport:
    loaded: list[str]
    missing: list[str]  # the model's tensors that keep their random start
    unused: list[str]  # the source's tensors that the model has no place for
    derived: list[str]  # the model's tensors that the source lacks, and that start from its image embeddings

    def __str__(self) -> str:
        def brief(names: list[str]) -> str:
            stems = dict.fromkeys(re.sub(r"\.(weight|bias|(blocks|layers)\..*)$", "", name) for name in names)
            return f" ({', '.join(stems)})" if names else ""

        derived = f"{len(self.derived)} made from the image model's{brief(self.derived)}, " if self.derived else ""
        return (
            f"{len(self.loaded)} tensors loaded, {derived}{len(self.missing)} newly initialised{brief(self.missing)}, "
            f"{len(self.unused)} unused{brief(self.unused)}"
        )


def write(folder: str | PathLike, document: dict[str, Any], tensors: dict[str, Tensor], tokenizer: str | None) -> None:
    folder = Path(folder)
    taken = [name for name in (CONFIG_FILE, TENSOR_FILE, TOKENIZER_FILE) if (folder / name).exists()]
    if taken:
        raise WeightsError(f"{folder / taken[0]} exists already; choose another folder")
    folder.mkdir(parents=True, exist_ok=True)
    with files.atomically(folder / TENSOR_FILE) as partial:
        save_tensors(tensors, partial)
    write_config(folder, document, tokenizer)


def write_config(folder: Path, document: dict[str, Any], tokenizer: str | None) -> None:
    if tokenizer:
        files.write_text(folder / TOKENIZER_FILE, tokenizer)
    document = {"format": "tvlt-fast", "format_version": FORMAT_VERSION, **document}
    files.write_text(folder / CONFIG_FILE, json.dumps(document, indent=2) + "\n")


def without_paths(recipe: dict[str, Any]) -> dict[str, Any]:
    """Return a recipe that is fit to publish. Weights that are trained need none of the files that it named."""
    return {name: value for name, value in recipe.items() if name not in PATH_FIELDS}


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Write a file with the usual permissions. The library's own would keep everyone else on a team from reading it."""
    path.touch()
    mode = path.stat().st_mode
    try:
        contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
        safetensors.torch.save_file(contiguous, path, {"format": "pt"})
    except safetensors.SafetensorError as error:  # how it reports a full disk
        raise OSError(str(error)) from error
    with contextlib.suppress(OSError):  # some network disks have no permissions
        path.chmod(mode)


def checkpoints_of(run: Path) -> list[Path]:
    """List a run's checkpoints, oldest first. A checkpoint gets its name only once it is whole."""
    found = [path for path in run.glob(f"{CHECKPOINTS}/step-*") if re.fullmatch(r"step-\d{7,}", path.name)]
    return sorted(filter(Path.is_dir, found), key=lambda path: int(path.name.removeprefix("step-")))


def read(source: str | PathLike, revision: str | None = None) -> Stored:
    path = _locate(source, revision)
    _verify_if_ours(path)
    try:
        has_config = path.name in FOLDER_TENSOR_FILES and (path.parent / CONFIG_FILE).exists()
        document = json.loads((path.parent / CONFIG_FILE).read_bytes()) if has_config else {}
        tensors, notes = _read_tensors(path)
        if has_config and (path.parent / image_models.PREPROCESSOR_FILE).exists():
            notes |= json.loads((path.parent / image_models.PREPROCESSOR_FILE).read_bytes())
        has_tokenizer = has_config and (path.parent / TOKENIZER_FILE).exists()
        tokenizer = (path.parent / TOKENIZER_FILE).read_text("utf-8") if has_tokenizer else None
    except (
        OSError,
        ValueError,
        RuntimeError,
        TypeError,
        EOFError,
        pickle.PickleError,
        safetensors.SafetensorError,
    ) as error:
        raise WeightsError(f"{path} is damaged or is not a file of weights: {str(error)[:300]}") from error
    if document.get("format") != "tvlt-fast":
        document = notes | document
        config, tensors = formats.translate(tensors, document, str(source))
        labels = formats.labels_in(document, config.get("outputs", 0))
        return Stored(str(source), config, tensors, {"labels": labels, "recipe": _recipe_in(document, labels)})
    if document["format_version"] > FORMAT_VERSION:
        raise WeightsError(f"{source} has format version {document['format_version']}; upgrade tvlt-fast to read it")
    return Stored(str(source), document["config"], tensors, document, document["model"], tokenizer)


def _recipe_in(document: dict[str, Any], labels: list[str]) -> dict[str, Any]:
    """The recipe that export.py noted in someone else's format, or what Hugging Face's own settings say of it."""
    if labels and document.get("problem_type") == "multi_label_classification":
        return {"multi_label": True} | document.get(RECIPE_KEY, {})
    return document.get(RECIPE_KEY, {})


def _verify_if_ours(path: Path) -> None:
    """Verify the checksums of weights that we wrote. Other people's folders may hold a state.json of their own."""
    try:
        is_ours = json.loads((path.parent / CONFIG_FILE).read_bytes()).get("format") == "tvlt-fast"
    except OSError:
        return
    except (ValueError, AttributeError):
        is_ours = True  # or the damage would be reported as something else
    if is_ours:
        checksums.verify_weights(path.parent, (CONFIG_FILE, path.name, TOKENIZER_FILE))


def load_into(model: nn.Module, stored: Stored, essential: Callable[[str], bool]) -> LoadReport:
    """Load the tensors that have a place in the model. Fails if one does not fit, or an `essential` one is missing."""
    own = model.state_dict()
    shared = {name: stored.tensors[name] for name in own if name in stored.tensors}
    for name, tensor in shared.items():
        if tensor.shape != own[name].shape:
            shapes = f"{list(tensor.shape)} there, {list(own[name].shape)} in the model"
            raise WeightsError(f"{stored.source} does not fit the model: {name} is {shapes}")
    missing = [name for name in own if name not in shared]
    unused = [name for name in stored.tensors if name not in own]
    absent = [name for name in missing if essential(name)]
    if absent:
        raise WeightsError(f"{stored.source} lacks {len(absent)} of the encoder's tensors, such as {absent[0]}")
    check_finite(shared, stored.source)
    model.load_state_dict(shared, strict=False)
    report = LoadReport([name for name in shared if name not in stored.derived], missing, unused, list(stored.derived))
    logger.log(logging.WARNING if missing else logging.INFO, "%s: %s", stored.source, report)
    return report


def check_finite(tensors: Mapping[str, Tensor], source: str) -> None:
    """Refuse the weights of a run that diverged."""
    # A sum is several times quicker than testing every number, and on a GPU all the sums are read back at once.
    sums = [tensor.detach().sum(dtype=torch.float32) for tensor in tensors.values()]
    for name, total in zip(tensors, torch.stack(sums).tolist() if sums else [], strict=True):
        if not math.isfinite(total):
            raise WeightsError(
                f"{source} has NaN or infinite weights, in {name}, so its training diverged. "
                "Use an earlier checkpoint, or train again with a lower --learning-rate"
            )


def _locate(source: str | PathLike, revision: str | None) -> Path:
    path = Path(source).expanduser()
    if not path.exists():
        path = _download(hub.address_of(str(source), revision))
    elif revision:
        raise WeightsError(f"{source} is a local path, which has no revision {revision}")
    if not path.is_dir():
        return path
    for folder in (path, *checkpoints_of(path)[-1:]):
        for name in FOLDER_TENSOR_FILES:
            if (folder / name).exists() and (folder / CONFIG_FILE).exists():
                return folder / name
    if (path / TRAINER_FILE).exists():
        raise WeightsError(
            f"{source} was saved by transformers' Trainer, without {CONFIG_FILE}. Build the same model and call its "
            "save_config on this folder; in future, pass processing_class=tvlt_fast.ConfigWriter(model) to Trainer"
        )
    raise WeightsError(f"{source} holds neither {TENSOR_FILE} with {CONFIG_FILE} nor a checkpoint")


def _download(address: hub.Address) -> Path:
    """Download the file of tensors, or their index, with all that `read` wants beside it."""
    named = PurePosixPath(address.file or "")
    if named.name not in FOLDER_TENSOR_FILES and named.name.endswith(formats.SUFFIXES):
        return address.fetch(str(named))
    folder = named.parent if named.name in FOLDER_TENSOR_FILES else named
    config = address.fetch(str(folder / CONFIG_FILE))
    is_ours = b'"tvlt-fast"' in config.read_bytes()
    with contextlib.suppress(WeightsError):  # not every model has one
        address.fetch(str(folder / (TOKENIZER_FILE if is_ours else image_models.PREPROCESSOR_FILE)))
    failures = []
    for name in FOLDER_TENSOR_FILES if folder == named else [named.name]:
        try:
            path = address.fetch(str(folder / name))
        except WeightsError as error:
            failures.append(error)
            continue
        for part in _parts_of(path) if name.endswith(INDEX_SUFFIX) else []:
            address.fetch(str(folder / part))
        return path
    raise failures[0]


def _parts_of(index: Path) -> list[str]:
    try:
        parts = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        if any(Path(part).name != part or not part.endswith(formats.SUFFIXES) for part in parts):
            raise ValueError("it names a part that is not a file of weights beside it")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise WeightsError(f"{index} is damaged or is not an index of weights: {error}") from error
    return parts


def _read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    if not path.name.endswith(INDEX_SUFFIX):
        return (safetensors.torch.load_file(path), {}) if path.suffix == ".safetensors" else _read_pickle(path)
    tensors: dict[str, Tensor] = {}
    for part in map(path.with_name, _parts_of(path)):
        if not part.exists():
            raise WeightsError(f"{path} lists {part.name}, which is not beside it")
        tensors |= _read_tensors(part)[0]
    return tensors, {}


def _read_pickle(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Read the tensors of a pickle, and what export.py noted with them.

    Trainers pickle their own objects beside the tensors. Each is read as an inert mapping, never run.
    """
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else []
    with torch.serialization.safe_globals([(collections.OrderedDict, name) for name in foreign]):
        stored = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    for wrapper in ("state_dict", "model"):
        if isinstance(stored, dict) and isinstance(stored.get(wrapper), dict):
            stored = stored[wrapper]
    if not isinstance(stored, dict):
        raise TypeError(f"it holds a {type(stored).__name__}, not named tensors")
    tensors = {name: value for name, value in stored.items() if isinstance(value, Tensor)}
    return tensors, getattr(stored, "_metadata", {}).get("", {})
