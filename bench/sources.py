"""`python -m bench.sources [--out FILE]`: the processor time to open each kind of source, and to decode a clip."""

import argparse
import io
import itertools
import json
import os
import tarfile
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import torch

from tvlt_fast.batch import ClipSettings, Needs
from tvlt_fast.data.loading.loader import load_batches
from tvlt_fast.data.loading.sampling import share_out
from tvlt_fast.data.sources.manifest import Manifest
from tvlt_fast.data.sources.source import open_source
from tvlt_fast.media.encode import VideoWriter

from .recording import append_results

SIZES = 3000, 30_000  # rows
ROWS_AN_ARCHIVE = 1000
DECODED = 256  # clips


def write_folder(folder: Path, sound: Path, rows: int) -> None:
    for row in range(rows):
        (folder / str(row % 10)).mkdir(exist_ok=True)
        os.link(sound, folder / f"{row % 10}/{row}.wav")


def write_folder_with_metadata(folder: Path, sound: Path, rows: int) -> None:
    write_folder(folder, sound, rows)
    lines = (f"{row % 10}/{row}.wav,{row % 7}\n" for row in range(rows))
    (folder / "metadata.csv").write_text("file_name,label\n" + "".join(lines))


def write_tars(folder: Path, sound: Path, rows: int) -> None:
    members = {"wav": sound.read_bytes(), "txt": b"a tone", "json": json.dumps({"label": 1}).encode()}
    for first in range(0, rows, ROWS_AN_ARCHIVE):
        with tarfile.open(folder / f"{first}.tar", "w") as tar:
            for row in range(first, first + ROWS_AN_ARCHIVE):
                for suffix, content in members.items():
                    header = tarfile.TarInfo(f"{row}.{suffix}")
                    header.size = len(content)
                    tar.addfile(header, io.BytesIO(content))


def write_parquet(folder: Path, sound: Path, rows: int) -> None:
    table = pa.Table.from_pylist(
        [{"audio": {"bytes": sound.read_bytes(), "path": "a.wav"}, "label": 1}] * ROWS_AN_ARCHIVE
    )
    for first in range(0, rows, ROWS_AN_ARCHIVE):
        pyarrow.parquet.write_table(table, folder / f"{first}.parquet", row_group_size=100)


def seconds_of(work: Callable[..., object], *arguments: object) -> float:
    began = time.process_time()
    work(*arguments)
    return time.process_time() - began


def epoch_seconds(manifest: Manifest) -> list[float]:
    """Time a first epoch, which decodes every row, and a second, which finds them in the cache."""
    rows = len(manifest)
    options = {"seed": 0, "training": True, "workers": 0, "device": torch.device("cpu")}
    settings = ClipSettings(speech_probability=0.0)
    batches = load_batches(manifest, share_out(range(2 * rows), 0, 1, 32), settings, Needs(frames=False), **options)

    def epoch() -> None:
        for batch in itertools.islice(batches, rows // 32):
            assert batch.waveforms[:, 1000:1100].std() > 0.1
            assert not batch.skipped

    return [seconds_of(epoch), seconds_of(epoch)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="a JSON Lines file to add the results to")
    args = parser.parse_args()
    writers = {"folder": write_folder, "folder with metadata.csv": write_folder_with_metadata}
    writers |= {"tars": write_tars, "Parquet": write_parquet}
    for rows in SIZES:
        for name, write in writers.items():
            with tempfile.TemporaryDirectory() as scratch:
                os.environ["TORCH_HOME"] = scratch
                sound = Path(scratch, "tone.wav")
                with VideoWriter(sound) as writer:
                    writer.add_audio("pcm_s16le", 8000)
                    writer.write_sound(0.5 * np.sin(np.arange(4000)))
                folder = Path(scratch, "data")
                folder.mkdir()
                write(folder, sound, rows)
                first, later = (seconds_of(open_source, folder) for _ in range(2))
                epochs = epoch_seconds(open_source(folder).sample(DECODED))
            clip, cached = (1000 * seconds / DECODED for seconds in epochs)
            times = {"first_opening_s": first, "later_opening_s": later, "clip_ms": clip, "cached_clip_ms": cached}
            about = {"source": name, "rows": rows}
            append_results(args.out, [about | {key: round(value, 2) for key, value in times.items()}])


if __name__ == "__main__":
    main()
