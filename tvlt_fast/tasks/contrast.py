"""Contrastive losses. Their negatives span all ranks, with gradients; each rank sums its own anchors' losses."""

import torch
import torch.nn.functional as F
from torch import Tensor

import tvlt_kernels as ops

from ..errors import SettingError
from ..ranks import Ranks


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
        from_x = F.cross_entropy(x @ all_y.T, targets, reduction="sum")
        from_y = F.cross_entropy(y @ all_x.T, targets, reduction="sum")
        return (from_x + from_y) / 2


def mil_nce(videos: Tensor, candidates: Tensor, owners: Tensor, scale: float, ranks: Ranks, first: int) -> Tensor:
    """VATT's MIL-NCE, which with one candidate a video is its NCE. Both directions share one denominator.

    `videos` holds every rank's. `owners`, on the host, gives each own candidate's video, counted from `first`.
    """
    with torch.autocast(videos.device.type, enabled=False):
        videos = l2_normalize(videos) * scale
        candidates = l2_normalize(candidates)
        anchors = owners.unique()
        foreign = ops.to_device(anchors[:, None] != owners, videos.device)
        own_videos = videos.index_select(0, ops.to_device(first + anchors, videos.device))
        to_all = (own_videos @ ranks.all_gather(candidates)[0].T).logsumexp(1)
        from_all = (candidates @ videos.T).logsumexp(1).masked_fill(foreign, -torch.inf).logsumexp(1)
        positives = (own_videos @ candidates.T).masked_fill(foreign, -torch.inf).logsumexp(1)
        return (to_all.logaddexp(from_all) - positives).sum()


def check_weights(**weights: float) -> None:
    if not any(weights.values()):
        raise SettingError(f"there is nothing to train on: one of {', '.join(weights)} must be above 0")
