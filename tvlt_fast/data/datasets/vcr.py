"""VCR as it is downloaded. A question gives two rows: one to choose its answer, and one for that answer's rationale."""

import collections
import re
from pathlib import Path
from typing import Any

import pyarrow as pa

from .common import json_lines, table_of

SPLITS = ("train", "val")  # the test split's answers are not published
_SPLIT_OFF = re.compile(r" (?=[.,?!;:%)]|n't\b|'(?:s|re|ve|ll|d|m)\b)|(?<=\() ")
_SPLIT_APOSTROPHE = re.compile(r" ' (?=(?:s|t|re|ve|ll|d|m)\b)")
Tokens = list[str | list[int]]  # words, and lists of the objects that are meant


def tables_in(folder: Path) -> dict[str, Path]:
    tables = {}
    for split in SPLITS:
        for path in filter(Path.is_file, (folder / f"{split}.jsonl", folder / f"vcr1annots/{split}.jsonl")):
            with path.open("rb") as file:
                if b'"rationale_choices"' in file.readline(2**20):
                    tables[split] = path
    return tables


def read(folder: Path) -> pa.Table:
    images = next((name for name in ("vcr1images/vcr1images", "vcr1images") if (folder / name).is_dir()), None)
    if images is None:
        raise ValueError("it has no folder vcr1images")
    rows = []
    for split, path in tables_in(folder).items():
        for entry in json_lines(path):
            rows += [row | {"split": split} for row in _rows(entry, images)]
    return table_of(rows)


def _rows(entry: dict[str, Any], images: str) -> list[dict[str, Any]]:
    names = _names_of(entry["objects"])
    # Those of every choice are painted, or the picture would give the right one away.
    sentences = [entry["question"], *entry["answer_choices"], *entry["rationale_choices"]]
    meant = {place for tokens in sentences for token in tokens if isinstance(token, list) for place in token}
    shared = {
        "video": f"{images}/{entry['img_fn']}",
        "boxes_file": f"{images}/{entry['metadata_fn']}",
        "drawn_boxes": [name if place in meant else "" for place, name in enumerate(names)],
        "question_id": entry["annot_id"],
    }
    rows = []
    question = _sentence(entry["question"], names)
    for kind in ("answer", "rationale"):
        choices = [_sentence(tokens, names) for tokens in entry[f"{kind}_choices"]]
        answer = choices[entry[f"{kind}_label"]]
        rows.append(shared | {"kind": kind, "question": question, "choices": choices, "answer": answer})
        question = f"{question} answer: {answer}"
    return rows


def _names_of(objects: list[str]) -> list[str]:
    """Such as Person 1, Person 2 and the car."""
    totals = collections.Counter(objects)
    seen: collections.Counter[str] = collections.Counter()
    names = []
    for kind in objects:
        seen[kind] += 1
        names.append(f"the {kind}" if totals[kind] == 1 else f"{kind.capitalize()} {seen[kind]}")
    return names


def _sentence(tokens: Tokens, names: list[str]) -> str:
    words = [" and ".join(names[place] for place in token) if isinstance(token, list) else token for token in tokens]
    return _SPLIT_OFF.sub("", _SPLIT_APOSTROPHE.sub("'", " ".join(words))).strip()
