import numpy as np

from tests.media.support import write_video
from tvlt_fast import load_clip

HERE = {"workers": 0, "device": "cpu"}
WINDOW = 65_535 / 44_100  # seconds, in the tiny recipes
RATE = 8  # frames a second
SCENES = [1, 5, 2, 6, 3, 7] * 2 + [4, 12, 20] + [6, 2, 5, 1, 7]  # demo clips, of which every fourth is red
EVENT = 12, 15  # when the red ones play


def write_recording(demo, path, scenes=SCENES):
    """A second of each of these demo clips."""
    clips = {scene: load_clip(demo / f"{scene:03}.mp4", 0, 1, RATE) for scene in set(scenes)}
    frames = np.concatenate([clips[scene].frames.permute(0, 2, 3, 1) for scene in scenes])
    sound = np.concatenate([clips[scene].waveform for scene in scenes])
    return write_video(
        path,
        len(scenes),
        RATE,
        size=(224, 224),
        draw=lambda number: frames[number],
        sound=lambda times: sound[np.round(times * 44_100).astype(int)],
        preset="ultrafast",
    )
