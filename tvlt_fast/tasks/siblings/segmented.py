"""Clips of one frame a segment, which MERLOT's and RESERVE's joint encoders see `group_size` at a time."""

from ...batch import ClipSettings
from ...errors import SettingError


def check_groups(clips: ClipSettings, group_size: int) -> None:
    if clips.num_frames % group_size:
        raise SettingError(f"num_frames must be a multiple of group_size, {group_size}")
