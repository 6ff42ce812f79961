"""From a folder of labelled clips to the timeline of a recording: python examples/timeline.py FOLDER

It makes its own videos in FOLDER/timeline. docs/timeline.md takes the same steps on the command line.
"""

import sys
from pathlib import Path

import tvlt_fast
from tvlt_fast.data.demo import COLOURS, FRAME_RATE, write_demo
from tvlt_fast.media.encode import VideoWriter

# Demo clips take the colours in turn, and every fourth is red. Here the red ones play from 12 to 15 s.
SCENES = [1, 5, 2, 6, 3, 7] * 2 + [4, 12, 20] + [6, 2, 5, 1, 7]
CLIPS = 64


def write_recording(demo: Path, path: Path, scenes: list[int] = SCENES) -> Path:
    """A second of each of these demo clips."""
    with VideoWriter(path) as writer:
        writer.add_video("libx264", (224, 224), FRAME_RATE, preset="ultrafast", g="10")
        writer.add_audio("aac", aac_coder="fast")
        for scene in scenes:
            clip = tvlt_fast.load_clip(demo / f"{scene:03}.mp4", 0, 1, FRAME_RATE)
            for frame in clip.frames:
                writer.write_frame(frame.permute(1, 2, 0).numpy())
            writer.write_sound(clip.waveform.numpy())
    return path


def main(folder: Path) -> None:
    folder.mkdir(parents=True)
    write_demo(folder / "demo", CLIPS)
    recording = write_recording(folder / "demo", folder / "recording.mp4")
    for number in range(CLIPS):
        of_its_class = folder / "clips" / list(COLOURS)[number % len(COLOURS)]
        of_its_class.mkdir(parents=True, exist_ok=True)
        (folder / "demo" / f"{number:03}.mp4").rename(of_its_class / f"{number:03}.mp4")

    run = folder / "run"
    tvlt_fast.train("classify-tiny", data=folder / "clips", out=run, steps=20, batch=8)
    scores = tvlt_fast.evaluate(run, folder / "clips")
    tvlt_fast.draw_confusion(scores).savefig(folder / "confusion.png")

    windows = tvlt_fast.predict(run, recording, windows=True, stride=0.5, top=len(COLOURS)).rows
    tvlt_fast.draw_timeline(windows).savefig(folder / "timeline.png")
    red = [window for window in windows if window["label"] == "red"]
    print(f"red from {red[0]['start']:.1f} to {red[-1]['end']:.1f} s")


if __name__ == "__main__":
    main(Path(sys.argv[1]) / "timeline")
