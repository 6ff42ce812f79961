"""Batches, in order, from worker processes."""

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterable

import torch

from ...batch import SOUND, Batch, ClipSettings, Needs
from ..shards.shard_index import check_serves
from ..sources.manifest import Manifest
from .dali_frames import DaliPrefetcher
from .decoders import DaliCodecs, choose_decoder
from .jobs import ROWS_AHEAD, JobResult, run_job
from .row_decoder import RowDecoder
from .sampling import Job, make_jobs, with_upcoming
from .workers import Workers

CACHE_BYTES = 2**31  # of decoded rows, over all of a training loader's workers


def load_batches(
    manifest: Manifest,
    spans: Iterable[range],
    settings: ClipSettings,
    needs: Needs = SOUND,
    *,
    seed: int,
    training: bool,
    workers: int,
    device: torch.device,
    shuffled: bool = True,
    decoder: str | DaliCodecs = "pyav",
    headers_only: bool = False,
    cache_bytes: int = CACHE_BYTES,
    finish: Callable[[Batch], Batch] | None = None,
) -> Generator[Batch, None, None]:
    """Yield a batch for each span of positions (see sampling.py). 0 workers decodes in this process.

    `decoder` is a name, or what `choose_decoder` made of one. Frames are on the host, unless DALI decoded them.
    With `headers_only`, the batches have only what the files' headers or the shards' index tell: no pixels, no sound.
    The workers apply `finish` to each batch, unless DALI decodes the frames after them.
    """
    check_serves(manifest, settings)
    for_dali = choose_decoder(decoder, manifest, settings, device, workers) if isinstance(decoder, str) else decoder
    own_cache = cache_bytes // max(workers, 1) if training and not headers_only else 0
    rows = RowDecoder(manifest, settings, needs, Workers(workers), training, headers_only, own_cache)
    dali = DaliPrefetcher(for_dali, rows, seed, device) if for_dali else None
    jobs = make_jobs(spans, len(manifest), seed, None if training else len(manifest), shuffled)
    if manifest.url:
        jobs = with_upcoming(jobs, rows.workers.count, ROWS_AHEAD)
    # Lazy, so that jobs stop asking for packets once DALI is given up.
    orders = ((job, dali.for_dali if dali else None) for job in jobs)

    def read(order: tuple[Job, DaliCodecs | None]) -> JobResult:
        result = run_job(rows, seed, *order)
        return result if finish is None or for_dali else dataclasses.replace(result, batch=finish(result.batch))

    reads = rows.workers.map(read, orders, pin_memory=device.type == "cuda")
    with contextlib.closing(reads):
        yield from dali.batches(reads) if dali else (result.batch for result in reads)
