"""Contrastive losses. Their negatives span all ranks, with gradients; each rank sums its own anchors' losses."""

import torch
import torch.nn.functional as F
from torch import Tensor

import tvlt_kernels as ops

from ..ranks import Ranks


def unit(vectors: Tensor) -> Tensor:
    vectors = vectors.float()
    return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-5).rsqrt()


def paired_contrast(x: Tensor, y: Tensor, scale: Tensor | float, ranks: Ranks, decoys: Tensor | None = None) -> Tensor:
    """x[i] belongs to y[i]: the mean of both directions' cross-entropy. `decoys` are more wrong answers for x."""
    with torch.autocast(x.device.type, enabled=False):
        x, y = unit(x) * scale, unit(y)
        (all_x, first), (all_y, _) = ranks.all_gather(x), ranks.all_gather(y)
        if decoys is not None:
            all_y = torch.cat([all_y, ranks.all_gather(unit(decoys))[0]])
        right = torch.arange(first, first + len(x), device=x.device)
        return sum(F.cross_entropy(a @ b.T, right, reduction="sum") for a, b in ((x, all_y), (y, all_x))) / 2  # type: ignore[return-value]


def multiple_instance_contrast(
    videos: Tensor, candidates: Tensor, owners: Tensor, scale: float, ranks: Ranks, first: int
) -> Tensor:
    """VATT's MIL-NCE, which with one candidate a video is its NCE. Both directions share one denominator.

    `videos` holds every rank's. `owners`, on the host, gives each own candidate's video, counted from `first`.
    """
    with torch.autocast(videos.device.type, enabled=False):
        videos, candidates, anchors = unit(videos) * scale, unit(candidates), owners.unique()
        foreign = ops.to_device(anchors[:, None] != owners, videos.device)
        own_videos = videos.index_select(0, ops.to_device(first + anchors, videos.device))
        to_all = (own_videos @ ranks.all_gather(candidates)[0].T).logsumexp(1)
        from_all = (candidates @ videos.T).logsumexp(1).masked_fill(foreign, -torch.inf).logsumexp(1)
        positives = (own_videos @ candidates.T).masked_fill(foreign, -torch.inf).logsumexp(1)
        return (to_all.logaddexp(from_all) - positives).sum()
