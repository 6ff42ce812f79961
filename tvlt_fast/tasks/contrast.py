"""Contrastive losses. Their negatives span all ranks, with gradients; each rank sums its own anchors' losses."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import tvlt_kernels as ops

from ..errors import SettingError
from ..ranks import Ranks

MAX_LOGITS = 2**26  # alive at once; RESERVE's text term has 36 times as many


def l2_normalize(vectors: Tensor) -> Tensor:
    vectors = vectors.float()
    return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-5).rsqrt()


def info_nce(x: Tensor, y: Tensor, scale: Tensor | float, ranks: Ranks, negatives: Tensor | None = None) -> Tensor:
    """x[i] belongs to y[i]: the mean of both directions' cross-entropy. `negatives` are more wrong answers for x."""
    with torch.autocast(x.device.type, enabled=False):
        x = l2_normalize(x) * scale
        y = l2_normalize(y)
        all_x, first = ranks.all_gather(x)
        all_y, _first = ranks.all_gather(y)
        if negatives is not None:
            all_y = torch.cat([all_y, ranks.all_gather(l2_normalize(negatives))[0]])
        targets = torch.arange(first, first + len(x), device=x.device)
        from_x = _cross_entropy(x, all_y, targets)
        from_y = _cross_entropy(y, all_x, targets)
        return (from_x + from_y) / 2


def mil_nce(videos: Tensor, candidates: Tensor, owners: Tensor, scale: float, ranks: Ranks, first: int) -> Tensor:
    """VATT's MIL-NCE, which with one candidate a video is its NCE. Both directions share one denominator.

    `videos` holds every rank's. `owners`, on the host, gives each own candidate's video, counted from `first`.
    """
    with torch.autocast(videos.device.type, enabled=False):
        videos = l2_normalize(videos) * scale
        candidates = l2_normalize(candidates)
        anchors = owners.unique()
        own_videos = videos.index_select(0, ops.to_device(first + anchors, videos.device))
        all_candidates, _first = ranks.all_gather(candidates)
        to_videos = torch.cat(_in_chunks(lambda rows: (rows @ videos.T).logsumexp(1), len(videos), candidates))

        def losses(rows: Tensor, numbers: Tensor) -> Tensor:
            foreign = ops.to_device(numbers[:, None] != owners, videos.device)
            to_all = (rows @ all_candidates.T).logsumexp(1)
            from_all = to_videos.masked_fill(foreign, -torch.inf).logsumexp(1)
            positives = (rows @ candidates.T).masked_fill(foreign, -torch.inf).logsumexp(1)
            return to_all.logaddexp(from_all) - positives

        return torch.cat(_in_chunks(losses, len(all_candidates), own_videos, anchors)).sum()


def _cross_entropy(queries: Tensor, keys: Tensor, targets: Tensor) -> Tensor:
    def total(rows: Tensor, wanted: Tensor) -> Tensor:
        return F.cross_entropy(rows @ keys.T, wanted, reduction="sum")

    return torch.stack(_in_chunks(total, len(keys), queries, targets)).sum()


def _in_chunks(function: Callable[..., Tensor], columns: int, *tensors: Tensor) -> list[Tensor]:
    """`function` of each chunk of the tensors' rows. If there are several, the backward makes their logits again."""
    rows = max(MAX_LOGITS // max(columns, 1), 1)
    if len(tensors[0]) <= rows:
        return [function(*tensors)]
    chunks = zip(*(tensor.split(rows) for tensor in tensors), strict=True)
    return [checkpoint(function, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks]


def check_weights(**weights: float) -> None:
    if not any(weights.values()):
        raise SettingError(f"there is nothing to train on: one of {', '.join(weights)} must be above 0")
