"""A file in object storage, read in blocks that can be requested ahead of time and are kept in a bounded cache."""

import collections
import io
import os
import threading
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, cast

from ..errors import StorageError
from . import store

BLOCK_BYTES = 2**20
CACHE_BYTES = 2**27  # in each process
MAX_BLOCKS = 512  # so that looking through them stays quick
MAX_SIZES = 4096  # objects whose size is remembered
WINDOW_BLOCKS = 2  # a guess at how much of a video's file one window takes
THREADS = 10  # as many as S3's client has connections

Block = tuple[str, int, int]  # a URL, and where the bytes start and stop


class _Cache:
    def __init__(self) -> None:
        self.generation = uuid.uuid4()  # tells what was read before `clear` from what is read after
        self._restart()
        os.register_at_fork(after_in_child=self._restart)  # a child has none of the threads

    def _restart(self) -> None:
        self.threads = ThreadPoolExecutor(THREADS)
        self._lock = threading.Lock()
        self._blocks: collections.OrderedDict[Block, Future[bytes]] = collections.OrderedDict()
        self._size = 0

    def clear(self) -> None:
        with self._lock:
            self._blocks.clear()
            self._size = 0
            self.generation = uuid.uuid4()

    def request(self, block: Block) -> None:
        """Fetch a block in the background. It gets one try, so that no thread delays the end of the program."""
        with self._lock:
            self._keep(block, self._blocks.get(block) or self.threads.submit(store.read, *block, patience=0))

    def holding(self, url: str, position: int) -> Block | None:
        """Find the latest block that has this byte, or will have it."""
        with self._lock:
            for its_url, start, stop in reversed(self._blocks):
                if start <= position < stop and its_url == url:
                    return url, start, stop
        return None

    def read(self, block: Block) -> bytes:
        with self._lock:
            future = self._blocks.get(block)
        with store.waiting():
            if future is None or future.exception():
                future = Future()
                future.set_result(store.read(*block))
        with self._lock:
            self._keep(block, future)
        return future.result()

    def _keep(self, block: Block, future: Future[bytes]) -> None:
        if self._blocks.pop(block, None) is None:
            self._size += block[2] - block[1]
        self._blocks[block] = future
        while self._size > CACHE_BYTES or len(self._blocks) > MAX_BLOCKS:
            (_, start, stop), _ = self._blocks.popitem(last=False)
            self._size -= stop - start


cache = _Cache()
_sizes: dict[str, int] = {}


def forget() -> None:
    """Drop all that has been read, as the objects may have changed since."""
    cache.clear()
    _sizes.clear()


def size_of(url: str, patience: float | None = None) -> int:
    """Give the size of an object, or of a local file."""
    if not store.is_url(url):
        return os.path.getsize(url)
    size = _sizes.get(url)
    if size is None:
        if len(_sizes) >= MAX_SIZES:
            _sizes.clear()
        with store.waiting():
            size = _sizes[url] = store.info(url, patience).size
    return size


class RemoteFile(io.BufferedIOBase):
    """An object, or with `byte_range` as (offset, size), a file inside one.

    Bytes that nobody has requested are read in even blocks, which count from the file's own start.
    """

    def __init__(self, url: str, byte_range: tuple[int, int] | None = None, block_bytes: int | None = None) -> None:
        self._url = url
        self._offset, self.size = byte_range or (0, size_of(url))
        self._block_bytes = block_bytes or BLOCK_BYTES
        self._position = 0
        self._last: tuple[int, bytes] = 0, b""  # a block's start and its bytes, which FFmpeg reads in many pieces
        self._failure: StorageError | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self.size)[whence], 0)
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        stop = self.size if size is None or size < 0 else min(self._position + size, self.size)
        pieces = []
        while self._position < stop:
            start, content = self._content_at(self._position)
            pieces.append(content[self._position - start : stop - start])
            self._position += len(pieces[-1])
        return b"".join(pieces)

    def request(self, start: int, stop: int) -> None:
        """Start fetching these bytes, as one block."""
        cache.request(self._block(start, stop))

    def _content_at(self, position: int) -> tuple[int, bytes]:
        if self._failure:  # FFmpeg may ask again, and would wait as long again
            raise self._failure
        start, content = self._last
        if not start <= position < start + len(content):
            start = position - position % self._block_bytes
            block = cache.holding(self._url, self._offset + position) or self._block(start, start + self._block_bytes)
            try:
                self._last = block[1] - self._offset, cache.read(block)
            except StorageError as error:
                self._failure = error
                raise
        return self._last

    def _block(self, start: int, stop: int) -> Block:
        return self._url, self._offset + start, self._offset + min(stop, self.size)


def open_binary(path: str, block_bytes: int | None = None) -> IO[bytes]:
    """Open a local file or an object."""
    return cast(IO[bytes], RemoteFile(path, None, block_bytes)) if store.is_url(path) else open(path, "rb")


def read_part(path: str, byte_range: tuple[int, int], start: int, size: int) -> bytes:
    """Read from `start` in the file that lies at `byte_range` of a local file or an object."""
    if store.is_url(path):
        file = RemoteFile(path, byte_range)
        file.seek(start)
        return file.read(size)
    with io.FileIO(path) as local:
        return os.pread(local.fileno(), size, byte_range[0] + start)


def prefetch(url: str, byte_range: tuple[int, int] | None, place: float) -> None:
    """Start fetching both ends of a video, where its index may be, and the part that `place`, from 0 to 1, suggests."""
    if byte_range is None:
        cache.threads.submit(lambda: prefetch(url, (0, size_of(url, patience=0)), place))
        return
    file = RemoteFile(url, byte_range)
    last = (file.size - 1) // BLOCK_BYTES
    window = int(place * max(file.size - WINDOW_BLOCKS * BLOCK_BYTES, 0)) // BLOCK_BYTES
    for number in sorted({0, *range(window, window + WINDOW_BLOCKS + 1), last}):
        if 0 <= number <= last:
            file.request(number * BLOCK_BYTES, (number + 1) * BLOCK_BYTES)
