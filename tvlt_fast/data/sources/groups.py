"""Groups of rows that stay on one side of a hold-out, such as the clips of one speaker or of one recording."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import DataError
from .manifest import Manifest
from .tables import tidy_name

DEFAULT_COLUMN = "group"
NO_GROUPS = "none"
_UCF_NAME = r"(?:^|/)(?P<group>v_[A-Za-z]+_g\d+)_c\d+\.\w+$"  # UCF-101's clips c01, c02, ... are cut from one video


def row_groups(manifest: Manifest, videos: pa.DictionaryArray, group_by: str) -> pa.DictionaryArray:
    """Number the rows so that those which must stay together get one number. `videos` is `splits.real_names`."""
    names = group_names(manifest, group_by)
    return videos if names is None else _join_groups(videos, names)


def group_names(manifest: Manifest, group_by: str) -> pa.ChunkedArray | None:
    """Name each row's group: by the column `group_by`, else by `group`, else by a UCF-101 file name."""
    column = tidy_name(group_by)
    if column == NO_GROUPS:
        return None
    if column and not manifest.has(column):
        known = ", ".join(manifest.own_columns)
        raise DataError(f"{manifest.name} has no column named {column} to group by; it has {known or 'only files'}")
    if manifest.has(column or DEFAULT_COLUMN):
        return manifest.text(column or DEFAULT_COLUMN)
    names = pc.struct_field(pc.extract_regex(manifest.sources, _UCF_NAME), "group")
    return names if names.null_count < len(names) else None


def _join_groups(videos: pa.DictionaryArray, names: pa.ChunkedArray) -> pa.DictionaryArray:
    """Number the rows so that two which share a video or a group, even through other rows, get one number."""
    video = videos.indices.to_numpy()
    is_grouped = names.is_valid().to_numpy()
    group = names.drop_null().combine_chunks().dictionary_encode().indices.to_numpy()
    lowest = np.arange(len(videos.dictionary))  # for each video, the first video that it is known to be joined to
    while True:
        of_group = np.full(len(group), len(lowest))
        np.minimum.at(of_group, group, lowest[video[is_grouped]])
        lower = lowest.copy()
        np.minimum.at(lower, video[is_grouped], of_group[group])
        if np.array_equal(lower, lowest):
            return pa.array(lowest[video]).dictionary_encode()
        lowest = lower[lower]
