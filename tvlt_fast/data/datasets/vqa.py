"""VQA v1 and v2, as published and as the authors lay them out. Spoken questions are audios/<question_id>.mp3."""

import re
from pathlib import Path
from typing import Any

import pyarrow as pa

from .common import json_lines, read_json, table_of

_AUTHORS_SPLITS = {"train": ("train", "train2014"), "dev": ("val", "val2014"), "test": ("test", "test2015")}


def is_authors(folder: Path) -> bool:
    for path in (folder / f"{name}.jsonl" for name in _AUTHORS_SPLITS):
        if path.is_file():
            with path.open("rb") as file:
                return b'"img_id"' in file.readline(2**20)
    return False


def read_authors(folder: Path) -> pa.Table:
    rows = []
    for name, (split, images) in _AUTHORS_SPLITS.items():
        path = folder / f"{name}.jsonl"
        for entry in json_lines(path) if path.exists() else []:
            named = re.search(r"(train|val|test)201\d", str(entry["img_id"]))  # a training list may hold val2014 too
            scores = entry.get("label")
            answer = None if scores is None else [{"answer": text, "score": float(scores[text])} for text in scores]
            image = f"{named[0] if named else images}/{entry['img_id']}.jpg"
            rows.append(_row(image, entry["question_id"], entry.get("sent") or entry.get("question"), answer, split))
    return _with_speech(folder, rows)


def read_official(folder: Path) -> pa.Table:
    """Read v2 if its files are there, else v1; and all the test questions if they are there, else test-dev."""
    version = "v2_" if any(folder.glob("v2_*_questions.json")) else ""
    rows = []
    for split, parts in {"train": ["train2014"], "val": ["val2014"], "test": ["test2015", "test-dev2015"]}.items():
        paths = (folder / f"{version}OpenEnded_mscoco_{part}_questions.json" for part in parts)
        path = next(filter(Path.exists, paths), None)
        if path is None:
            continue
        images = parts[0]
        marked = (
            [] if split == "test" else read_json(folder / f"{version}mscoco_{images}_annotations.json")["annotations"]
        )
        answers = {entry["question_id"]: [person["answer"] for person in entry["answers"]] for entry in marked}
        for entry in read_json(path)["questions"]:
            image = f"{images}/COCO_{images}_{entry['image_id']:012}.jpg"
            number = entry["question_id"]
            rows.append(_row(image, number, entry["question"], answers.get(number), split))
    return _with_speech(folder, rows)


def _row(*cells: Any) -> dict[str, Any]:
    return dict(zip(("video", "question_id", "question", "answer", "split"), cells, strict=True))


def _with_speech(folder: Path, rows: list[dict[str, Any]]) -> pa.Table:
    if not (folder / "audios").is_dir():
        return table_of(rows)
    return table_of([row | {"audio": f"audios/{row['question_id']}.mp3"} for row in rows])
