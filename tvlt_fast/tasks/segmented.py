from ..batch import ClipSettings
from ..errors import SettingError
from .task import Task


class SegmentedPretrain(Task):
    """Contrastive pretraining on clips of one frame a segment, which a joint encoder sees `group_size` at a time."""

    contrasts_clips = True

    def fit(self, clips: ClipSettings) -> None:
        super().fit(clips)
        if clips.num_frames % self.settings.group_size:
            raise SettingError(f"num_frames must be a multiple of group_size, {self.settings.group_size}")
