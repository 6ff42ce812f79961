"""CMU-MOSEI as the authors lay it out, with sentiment and emotions side by side."""

from pathlib import Path
from typing import Any

import pyarrow as pa

from ..sources.tables import ROW, read_table
from .common import table_of


def read(folder: Path) -> pa.Table:
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for split in ("train", "valid", "test"):
        # The instructions call it audio and the loader audio_wav. With neither, the videos' own sound is used.
        sounds = next((name for name in ("audio_wav", "audio") if (folder / split / name).is_dir()), None)
        for labels in ("labels_emotion", "labels"):
            path = folder / labels / f"label_file_{split}.csv"
            if path.exists():
                for cells in read_table(path, ("filename",)).drop_columns([ROW]).to_pylist():
                    name = (cells.pop("filename") or "").removesuffix(".mp4")
                    files = {"video": f"{split}/video/{name}.mp4", "audio": sounds and f"{split}/{sounds}/{name}.wav"}
                    # A start and an end would be times in the video that this file was cut from.
                    kept = {column: value for column, value in cells.items() if column not in ("start", "end", "image")}
                    rows[split, name] = rows.get((split, name), {}) | kept | files | {"split": split}
    return table_of(list(rows.values()))
