"""The order of two segments as one of four classes, and the order of a story from all its pairs."""

import itertools

import torch
from torch import Tensor, nn

MAX_LENGTH = 8  # every order is scored
OTHER_VIDEO, SAME_TIME, EARLIER, LATER = range(4)


def relations(first: Tensor, second: Tensor) -> Tensor:
    """The class of each pair of times, [..., first, second]."""
    first = first[..., :, None]
    second = second[..., None, :]
    return SAME_TIME + (EARLIER - SAME_TIME) * (first < second) + (LATER - SAME_TIME) * (first > second)


def pair_logits(head: nn.Module, first: Tensor, second: Tensor) -> Tensor:
    """[groups, first, second, 4], from two [groups, segments, width]."""
    return head(torch.cat(torch.broadcast_tensors(first[:, :, None], second[:, None]), 3)).float()


def pair_losses(logits: Tensor) -> Tensor:
    times = torch.arange(logits.shape[1], device=logits.device)
    return -logits.log_softmax(3).take_along_dim(relations(times, times)[None, ..., None], 3)[..., 0]


def best_order(chances: Tensor) -> list[int]:
    """Each frame's place, from [captions, frames, 3] without OTHER_VIDEO. In a tie the true order, 0, 1, ..., loses."""
    orders = torch.tensor(list(itertools.permutations(range(len(chances))))).flip(0)
    implied = relations(torch.arange(len(chances)), orders) - SAME_TIME
    return orders[chances.log()[None].take_along_dim(implied[..., None], 3).sum((1, 2, 3)).argmax()].tolist()


def order_metrics(order: list[int]) -> dict[str, float]:
    count = len(order)
    pairs = list(itertools.combinations(order, 2))
    return {
        "spearman": 1 - 6 * sum((place - true) ** 2 for true, place in enumerate(order)) / (count**3 - count),
        "pairwise_accuracy": sum(first < second for first, second in pairs) / len(pairs),
        "displacement": sum(abs(place - true) for true, place in enumerate(order)) / count,
    }
