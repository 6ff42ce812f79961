"""The names of classes: which spellings are one class, and files that list them."""

import collections
import functools
import json
import logging
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ...errors import DataError, SettingError

_NUMBER = r"(?:-?\d+(?:\.\d*)?(?:e-?\d+)?|true|false)"
_VECTOR = re.compile(rf"(?:array|tensor)?[(\[{{ ]*{_NUMBER}(?:(?:, ?|[ |]){_NUMBER})+[)\]}} ]*")
_HOW_TO_LIST = "put | between a clip's classes, as in dog|rain. If it is the name of one class, list it in labels_file"

logger = logging.getLogger("tvlt_fast")


def label_name(value: object) -> str:
    """Name a label, so that 3, 3.0 and "3" are the same whichever format the manifest has."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


@functools.lru_cache(maxsize=2**16)
def label_key(name: str) -> str:
    """Fold spellings that differ only in case, spacing, Unicode form or a spreadsheet's trailing .0."""
    name = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", name)


class LabelIndex:
    """Finds a label by its name, and failing that by its key, so that a list may itself tell A from a."""

    def __init__(self, labels: list[str]) -> None:
        self._places = {label_key(label): place for place, label in enumerate(labels)}
        self._places |= {label: place for place, label in enumerate(labels)}

    def find(self, label: str) -> int | None:
        return self._places.get(label, self._places.get(label_key(label)))


def distinct_labels(names: Iterable[str]) -> list[str]:
    """Name each class by its commonest spelling, and sort them."""
    spellings = collections.defaultdict(list)
    for name, _ in sorted(collections.Counter(names).items(), key=lambda counted: (-counted[1], counted[0])):
        spellings[label_key(name)].append(name)
    if merged := [same for same in spellings.values() if len(same) > 1]:
        logger.info("%d classes have several spellings, such as %s", len(merged), " and ".join(map(ascii, merged[0])))
    return sorted(same[0] for same in spellings.values())


def refuse_packed_labels(labels: list[str]) -> None:
    """Raise if a name looks like several classes in one cell, of which each combination would become a class."""
    keys = list(map(label_key, labels))
    parts = [re.split(" " if re.fullmatch(r"[\d ]+", key) else r" ?[,;] ?", key) for key in keys]
    alone = {own[0] for own in parts if len(own) == 1}
    uses = collections.Counter(part for own in parts for part in set(own))
    vectors = [_numbers_in(key) for key in keys]
    are_all_flags = all(vector and min(vector) >= 0 and max(vector) <= 1 for vector in vectors)
    for label, key, own, vector in zip(labels, keys, parts, vectors, strict=True):
        is_flags = len(vector) > 2 and set(vector) <= {0, 1}
        if is_flags or are_all_flags or key.startswith(("{'", '{"')):
            raise DataError(f"label {label!r} has a flag or a score for each class; name them, and {_HOW_TO_LIST}")
        is_range = len(vector) == 2 and "," in key  # such as [0, 10], or the decimal 1,5
        is_unspaced = not vector and not re.search(r"[,;] ", key)  # as "rain, heavy" is not
        are_classes = set(own) <= alone or (is_unspaced and any(uses[part] > 1 for part in own))
        is_list = len(vector) > 2 or (vector and not is_range and not key[0].isdigit())
        if is_list or (len(own) > 1 and are_classes):
            raise DataError(f"label {label!r} looks like several classes; {_HOW_TO_LIST}")


def _numbers_in(key: str) -> list[float]:
    """Read two or more numbers as Python, NumPy or PyTorch print them. Any other name has none."""
    if not _VECTOR.fullmatch(key):
        return []
    return [float({"true": 1, "false": 0}.get(number, number)) for number in re.findall(_NUMBER, key)]


def read_labels(path: str) -> list[str]:
    """Read JSON: a list, each label's index, each index's label, or a Hugging Face config.json with one."""
    try:
        stored = _in_order(json.loads(Path(path).read_bytes()))
        for index, label in enumerate(stored):
            if label is None or label != label or not str(label).strip():
                raise ValueError(f"label {index} is {json.dumps(label)}; give every class a name")
        labels = list(map(str, stored))
        if not labels:
            raise ValueError("it lists no label")
        if len(set(labels)) < len(labels):
            raise ValueError("each label must occur once")
    except (OSError, ValueError) as error:
        raise SettingError(f"labels_file {path} cannot be used: {error}") from error
    return labels


def _in_order(stored: Any) -> list[Any]:
    if isinstance(stored, dict):
        stored = next((stored[key] for key in ("id2label", "label2id") if isinstance(stored.get(key), dict)), stored)
    if isinstance(stored, list) and not any(isinstance(label, list | dict) for label in stored):
        return stored
    if not isinstance(stored, dict) or any(isinstance(value, list | dict) for value in stored.values()):
        raise ValueError("it must be a list of labels, or map labels to indices or indices to labels")
    indices = [str(index) for index in range(len(stored))]
    by_value = {str(index): label for label, index in stored.items()}
    # {"0": "1", "1": "0"} could be either way round; only an index is ever written as a bare number.
    is_by_label = all(isinstance(index, int) for index in stored.values())
    for by_index in (by_value, stored) if is_by_label else (stored, by_value):
        if by_index.keys() == set(indices):
            return [by_index[index] for index in indices]
    raise ValueError("each index from 0 up must occur once")
