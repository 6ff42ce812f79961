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

from ...errors import SettingError

logger = logging.getLogger("tvlt_fast")


def label_name(value: object) -> str:
    """3, 3.0 and "3" have one name, whichever format the manifest has."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


@functools.lru_cache(maxsize=2**16)
def label_key(name: str) -> str:
    """The same for spellings that differ only in case, spacing, Unicode form or a spreadsheet's trailing .0."""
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
    """One name for each class, sorted: its commonest spelling."""
    spellings = collections.defaultdict(list)
    for name, _ in sorted(collections.Counter(names).items(), key=lambda counted: (-counted[1], counted[0])):
        spellings[label_key(name)].append(name)
    if merged := [same for same in spellings.values() if len(same) > 1]:
        logger.info("%d classes have several spellings, such as %s", len(merged), " and ".join(map(ascii, merged[0])))
    return sorted(same[0] for same in spellings.values())


def read_labels(path: str) -> list[str]:
    """From JSON: a list, each label's index, each index's label, or a Hugging Face config.json that holds one."""
    try:
        labels = _in_order(json.loads(Path(path).read_bytes()))
        if not labels:
            raise ValueError("it lists no label")
        if len(set(labels)) < len(labels):
            raise ValueError("each label must occur once")
    except (OSError, ValueError) as error:
        raise SettingError(f"labels_file {path} cannot be used: {error}") from error
    return labels


def _in_order(stored: Any) -> list[str]:
    if isinstance(stored, dict):
        stored = next((stored[key] for key in ("id2label", "label2id") if isinstance(stored.get(key), dict)), stored)
    if isinstance(stored, list) and not any(isinstance(label, list | dict) for label in stored):
        return [str(label) for label in stored]
    if not isinstance(stored, dict) or any(isinstance(value, list | dict) for value in stored.values()):
        raise ValueError("it must be a list of labels, or map labels to indices or indices to labels")
    indices = [str(index) for index in range(len(stored))]
    by_value = {str(index): label for label, index in stored.items()}
    # {"0": "1", "1": "0"} could be either way round; only an index is ever written as a bare number.
    is_by_label = all(isinstance(index, int) for index in stored.values())
    for by_index in (by_value, stored) if is_by_label else (stored, by_value):
        if by_index.keys() == set(indices):
            return [str(by_index[index]) for index in indices]
    raise ValueError("each index from 0 up must occur once")
