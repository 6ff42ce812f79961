"""`python -m bench.object_storage s3://BUCKET/PREFIX`: the loader's rate from an S3 server with latency, and from disk.

AWS_ENDPOINT_URL names the server, over plain HTTP. A relay in front of it holds each request back. The prefix must be
empty, and is emptied again.
"""

import argparse
import asyncio
import contextlib
import multiprocessing
import os
import socket
import statistics
import sys
import tarfile
import tempfile
import time
import urllib.parse
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet
import torch

from tvlt_fast.batch import ClipSettings
from tvlt_fast.data.loading.loader import load_batches
from tvlt_fast.data.loading.sampling import share_out
from tvlt_fast.data.shards.prepare import prepare
from tvlt_fast.data.sources.source import open_source

from . import media
from .recording import append_results

LATENCY = 0.030  # seconds
BATCH = 8
ROUNDS = 3
SETTINGS = ClipSettings()


def relay(listener: socket.socket, host: str, port: int) -> None:
    async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay: float) -> None:
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(2**20):
                await asyncio.sleep(delay)
                writer.write(data)
                await writer.drain()

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        server_reader, server_writer = await asyncio.open_connection(host, port, limit=2**20)
        await asyncio.gather(copy(reader, server_writer, LATENCY), copy(server_reader, writer, 0))

    async def serve() -> None:
        await (await asyncio.start_server(connect, sock=listener)).serve_forever()

    asyncio.run(serve())


def write_shards(folder: Path, video: Path, rows: int) -> None:
    """Each row is a copy of one, in an object of its own, so that no cache can serve it."""
    prepare(open_source(video), folder, SETTINGS, 0)
    names = [f"shard-{row:06}.tar" for row in range(rows)]
    for name in names[1:]:
        os.link(folder / names[0], folder / name)
    index = pyarrow.parquet.read_table(folder / "index.parquet").take([0] * rows)
    index = index.set_column(index.schema.get_field_index("video"), "video", pa.array(names))
    pyarrow.parquet.write_table(index, folder / "index.parquet", write_page_checksum=True)


def write_tar(folder: Path, video: Path, rows: int) -> None:
    with tarfile.open(folder / "0.tar", "w") as tar:
        for row in range(rows):
            tar.add(video, f"{row}.mp4")


def write_files(folder: Path, video: Path, rows: int) -> None:
    for row in range(rows):
        os.link(video, folder / f"{row}.mp4")


def clip_seconds(source: str | Path) -> tuple[float, float]:
    """Time a clip of one epoch, from the very start: by the clock, and by this process's processor time."""
    manifest = open_source(source)
    spans = share_out(range(len(manifest)), 0, 1, BATCH)
    options = {"seed": 0, "training": True, "workers": 0, "device": torch.device("cpu"), "cache_bytes": 0}
    batches = load_batches(manifest, spans, SETTINGS, **options)
    processor = time.process_time()
    clock = time.perf_counter()
    for batch in batches:
        assert not batch.skipped
    return (time.perf_counter() - clock) / len(manifest), (time.process_time() - processor) / len(manifest)


def opening_seconds(source: str | Path) -> float:
    began = time.perf_counter()
    open_source(source)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix")
    parser.add_argument("--out", type=Path, help="a JSON Lines file to add the results to")
    args = parser.parse_args()
    prefix = args.prefix.rstrip("/")
    direct = fsspec.filesystem("s3", endpoint_url=os.environ["AWS_ENDPOINT_URL"], use_listings_cache=False)
    if direct.find(prefix):
        sys.exit(f"{prefix} is not empty")
    server = urllib.parse.urlsplit(os.environ["AWS_ENDPOINT_URL"])
    listener = socket.create_server(("127.0.0.1", 0))
    multiprocessing.Process(target=relay, args=(listener, server.hostname, server.port), daemon=True).start()
    os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{listener.getsockname()[1]}"
    cases = {
        "shards, 10 s a row": (write_shards, 10, 256),
        "shards, 100 s a row": (write_shards, 100, 256),
        "a tar of 10 s videos": (write_tar, 10, 24),
        "a folder of 10 s videos": (write_files, 10, 24),
    }
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TORCH_HOME"] = scratch
        loop = media.write_loop(Path(scratch, "loop.mp4"), 360)
        for number, (name, (write, seconds, rows)) in enumerate(cases.items()):
            folder = Path(scratch, str(number))
            folder.mkdir()
            write(folder, media.repeat(loop, Path(scratch, f"{number}.mp4"), seconds), rows)
            url = f"{prefix}/{number}"
            for path in folder.glob("[!.]*"):
                direct.put_file(str(path), f"{url}/{path.name}")
            opening = opening_seconds(url)
            rounds = [(*clip_seconds(folder), *clip_seconds(url)) for _ in range(ROUNDS)]
            disk, disk_processor, remote, remote_processor = map(statistics.median, zip(*rounds, strict=True))
            figures = {"first_opening_s": opening, "disk_clips_per_s": 1 / disk, "s3_clips_per_s": 1 / remote}
            figures |= {"share": disk / remote, "share_by_processor_time": disk_processor / remote_processor}
            about = {"source": name, "rows": rows, "latency_s": LATENCY}
            append_results(args.out, [about | {key: round(value, 2) for key, value in figures.items()}])
            direct.rm(url, recursive=True)


if __name__ == "__main__":
    main()
