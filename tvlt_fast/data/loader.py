"""Batches, in order, from worker processes."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Generator, Iterable

import torch

from ..batch import SOUND, Batch, ClipSettings, Needs
from .decoders import choose_decoder, reason_of
from .manifest import Manifest
from .reader import Reader
from .sampling import make_jobs
from .shards import check_serves
from .workers import Workers

TOLERATED_REFUSALS = 5, 0.05  # so many batches, plus this share of all; each costs a process and a second decode

logger = logging.getLogger("tvlt_fast")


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
    decoder: str = "pyav",
) -> Generator[Batch, None, None]:
    """A batch for each span of positions (see sampling.py), on the host. 0 workers decodes in this process."""
    check_serves(manifest, settings)
    dali, packing = choose_decoder(decoder, manifest, settings, device, workers) or (None, None)
    reader = Reader(manifest, settings, needs, seed, training, Workers(workers))
    jobs = make_jobs(spans, len(manifest), seed, None if training else len(manifest), shuffled)
    refusals, warn_once = 0, functools.cache(logger.warning)
    # Lazy, so that jobs stop asking for packets once DALI is given up.
    orders = ((job, packing) for job in jobs)
    reads = reader.workers.map(lambda order: reader.read(*order), orders, pin_memory=device.type == "cuda")
    with contextlib.closing(reads):
        for count, read in enumerate(reads):
            for reason in read.unfit:
                warn_once("Decoding some files with PyAV: %s", reason)
            try:
                decoded = dali.frames(list(read.packed.values())) if dali and read.packed else []
            except RuntimeError as error:
                if (refusals := refusals + 1) == 1:
                    logger.warning("Decoding some files with PyAV: %s", reason_of(error))
                if refusals > TOLERATED_REFUSALS[0] + TOLERATED_REFUSALS[1] * count:
                    packing = None
                    warn_once("Decoding with PyAV from now on: DALI has refused too many files")
                spare = dataclasses.replace(reader, workers=Workers(min(workers, 1)))
                (read,), decoded = spare.workers.map(spare.read, [read.job]), []
            for place, frames in zip(read.packed, decoded, strict=True):
                read.batch.video.numpy()[place, : len(frames)] = frames
            yield read.batch


def load_headers(
    manifest: Manifest,
    spans: Iterable[range],
    settings: ClipSettings,
    needs: Needs = SOUND,
    *,
    seed: int,
    training: bool,
    workers: int,
) -> Generator[Batch, None, None]:
    """What `load_batches` will give, as far as the files' headers or the shards' index tell: no pixels, no sound."""
    reader = Reader(manifest, settings, needs, seed, training, Workers(workers), headers_only=True)
    jobs = make_jobs(spans, len(manifest), seed, None if training else len(manifest))
    return reader.workers.map(lambda job: reader.read(job).batch, jobs)
