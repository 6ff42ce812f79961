"""A folder as a table: its media, with the splits and classes that its subfolders name."""

import collections
import itertools
import logging
import os
import re
from pathlib import Path

from .listing import ANIMATION_SUFFIXES, AUDIO_SUFFIXES, IMAGE_SUFFIXES, VIDEO_SUFFIXES
from .manifest import SPLITS

MAX_SPLIT_DEPTH = 3
FOLDER_SPLITS = SPLITS | dict.fromkeys(("eval", "evaluation", "holdout"), "test")
_SPLIT_WORD = re.compile(rf"(?<![a-z])(?:{'|'.join(FOLDER_SPLITS)})(?![a-z])")
_SPLIT_FOLDER = re.compile(r"([a-z]+?)[ _-]?(?:set|split|data|videos?|clips|images|\d+)?")

logger = logging.getLogger("tvlt_fast")


def named_by_folders(folder: Path | None, paths: list[str]) -> dict[str, list]:
    """Give the files the columns video, and split and label where their folders name them.

    Those outside every split's folder are left out, with a warning if their `folder` is given.
    """
    folders = collections.Counter(map(os.path.dirname, paths))
    parts = {name: name.split("/") if name else [] for name in folders}
    split_of = _splits_by_name({name for own in parts.values() for name in own[:MAX_SPLIT_DEPTH]})
    depth = _split_depth(list(parts.values()), list(folders.values()), split_of)
    columns: dict[str, list] = {"video": paths}
    if depth is not None:
        splits = {name: split_of[own[depth]] if len(own) > depth else None for name, own in parts.items()}
        warn_left_out(folder, [path for path in paths if not splits[os.path.dirname(path)]], "in no split's folder")
        paths = [path for path in paths if splits[os.path.dirname(path)]]
        columns = {"video": paths, "split": [splits[os.path.dirname(path)] for path in paths]}
        parts = {name: own for name, own in parts.items() if splits[name]}
        # A folder above the splits that holds them all, as an archive unpacks into, is no class.
        above = [level for level in range(depth) if len({own[level] for own in parts.values()}) > 1]
        parts = {name: [own[level] for level in above] + own[depth + 1 :] for name, own in parts.items()}
    labels = [next(iter(parts[os.path.dirname(path)]), None) for path in paths]
    return columns | ({"label": labels} if any(labels) else {})


def split_named(name: str) -> str | None:
    """Give the split of a folder named train, Training, val_256, test-set or the like."""
    found = _SPLIT_FOLDER.fullmatch(name.lower())
    return FOLDER_SPLITS.get(found[1]) if found else None


def _splits_by_name(names: set[str]) -> dict[str, str | None]:
    """Names that differ in nothing but a split's word are splits too: train_rgb and val_rgb, but not train_station."""
    splits = {name: split_named(name) for name in names}
    alike: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for name in names:
        if found := _SPLIT_WORD.search(name.lower()):
            alike[_SPLIT_WORD.sub("/", name.lower(), 1)][name] = FOLDER_SPLITS[found[0]]
    for group in alike.values():
        if set(group.values()) > {"train"}:
            splits |= group
    return splits


def warn_left_out(folder: Path | None, paths: list[str], reason: str) -> None:
    if folder and paths:
        logger.warning("%s: leaving out what is %s: %d files, such as %s", folder, reason, len(paths), paths[0])


def media_among(found: list[str], folder: Path | None = None) -> list[str]:
    """Keep the videos, or if there are none, the sounds or the images, whichever are more.

    The others are taken for thumbnails, covers and extracted sound tracks. So is an animation with a video's name.
    If their `folder` is given, a warning names them.
    """
    videos = [path for path in found if path.lower().endswith(VIDEO_SUFFIXES)]
    if len(videos) == len(found):
        return found
    sounds = [path for path in found if path.lower().endswith(AUDIO_SUFFIXES)]
    pictures = [path for path in found if path.lower().endswith(ANIMATION_SUFFIXES + IMAGE_SUFFIXES)]
    if videos:
        names = {os.path.splitext(path)[0] for path in videos}
        others = [path for path in pictures + sounds if os.path.splitext(path)[0] not in names]
        for kind, suffixes in (("an image", IMAGE_SUFFIXES), ("a sound", AUDIO_SUFFIXES)):
            warn_left_out(folder, [path for path in others if path.lower().endswith(suffixes)], f"{kind} among videos")
        return sorted(videos + [path for path in others if path.lower().endswith(ANIMATION_SUFFIXES)])
    if len(sounds) > len(pictures):
        warn_left_out(folder, pictures, "an image among sounds")
        return sounds
    warn_left_out(folder, sounds, "a sound among images")
    return pictures


def _split_depth(folders: list[list[str]], sizes: list[int], split_of: dict[str, str | None]) -> int | None:
    """How far down the splits' folders lie. One of them by itself among others is a class: train, bus and car."""
    for depth in range(MAX_SPLIT_DEPTH):
        named = [split_of[parts[depth]] if len(parts) > depth else None for parts in folders]
        holds_most = 2 * sum(itertools.compress(sizes, named)) > sum(sizes)  # or they are of one dataset among many
        if len(set(named) - {None}) > 1 and (depth == 0 or holds_most):
            return depth
    splits = {split_of[parts[0]] for parts in folders if parts}
    if splits and None not in splits:
        return 0
    # With classes inside it, and none inside the folders beside it, it is a split after all.
    nested = {split_of[parts[0]] for parts in folders if len(parts) > 1}
    classes = {parts[1] for parts in folders if len(parts) > 1}
    return 0 if nested == {"train"} and len(classes) > 1 else None
