"""MSR-VTT, YouCook2, CrossTask and Places audio captions. An absent file keeps its row, so that it is counted."""

import collections
import csv
import re
from pathlib import Path

import pyarrow as pa

from .common import lines_of, read_json, table_of, videos_by_id


def read_msr_vtt(folder: Path) -> pa.Table:
    """Read AVLnet's split, which the paper follows: Miech's training list, and JSFusion's 1,000 test clips."""
    lists = folder / "high-quality/structured-symlinks"
    captions = collections.defaultdict(list)
    for entry in read_json(folder / "annotation/MSR_VTT.json")["annotations"]:
        captions[entry["image_id"]].append(entry["caption"])
    splits = dict.fromkeys(lines_of(lists / "train_list_miech.txt"), "train")
    splits |= dict.fromkeys(lines_of(lists / "val_list_jsfusion.txt"), "test")
    return table_of(
        [{"video": f"videos/all/{name}.mp4", "text": captions[name], "split": split} for name, split in splits.items()]
    )


def read_youcook2(folder: Path) -> pa.Table:
    videos = videos_by_id(folder, "raw_videos")
    rows = []
    for name, entry in read_json(folder / "youcookii_annotations_trainval.json")["database"].items():
        video = videos.get(name, f"raw_videos/{entry['subset']}/{entry['recipe_type']}/{name}.mp4")
        for step in entry["annotations"]:
            start, end = step["segment"]
            rows.append(
                {"video": video, "start": start, "end": end, "text": step["sentence"], "split": entry["subset"]}
            )
    return table_of(rows)


def read_crosstask(folder: Path) -> pa.Table:
    """Make a row of each annotated step."""
    steps = {}
    for block in re.split(r"\n\s*\n", (folder / "tasks_primary.txt").read_text("utf-8-sig").strip()):
        task, _title, _address, _count, names = block.strip().splitlines()
        steps[task.strip()] = names.split(",")
    videos = videos_by_id(folder, "videos")
    rows = []
    held_out = {name for _, name, *_ in csv.reader(lines_of(folder / "videos_val.csv"))}
    for path in sorted((folder / "annotations").glob("[!.]*.csv")):
        task, _, name = path.stem.partition("_")
        video = {"video": videos.get(name, f"videos/{name}.mp4"), "split": "val" if name in held_out else "train"}
        for step, start, end in csv.reader(lines_of(path)):
            if float(end) > float(start):  # some steps are marked at an instant
                rows.append(video | {"start": float(start), "end": float(end), "text": steps[task][int(step) - 1]})
    return table_of(rows)


def is_places(folder: Path) -> bool:
    if (folder / "val.json").is_file() and (folder / "train.json").is_file():
        return b'"audio_base_path"' in (folder / "val.json").read_bytes()
    return False


def read_places(folder: Path) -> pa.Table:
    """Read its listings. Where their base paths do not exist, images/ and the folder itself are used."""
    rows = []
    for split in ("train", "val"):
        listing = read_json(folder / f"{split}.json")
        images, sounds = (
            Path(listing[key] if listing[key] and (folder / listing[key]).is_dir() else fallback)
            for key, fallback in (("image_base_path", "images"), ("audio_base_path", ""))
        )
        for entry in listing["data"]:
            image = images / entry["image"].lstrip("/")
            sound = sounds / entry["wav"].lstrip("/")
            rows.append({"video": str(image), "audio": str(sound), "text": entry.get("asr_text"), "split": split})
    return table_of(rows)
