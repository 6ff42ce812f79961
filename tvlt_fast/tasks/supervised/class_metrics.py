"""Results for each class, from all the scored rows' logits."""

import math
import statistics

import torch
from torch import Tensor

from ..task import Evaluation


def of_one_label(labels: list[str], logits: Tensor, targets: Tensor) -> Evaluation:
    """`targets` has each row's class. As in `top1`, a tie or a NaN counts against it."""
    is_target = torch.nn.functional.one_hot(targets, len(labels)).bool()
    rival_logits, rivals = logits.masked_fill(is_target, -math.inf).max(1)
    guesses = targets.where(logits[is_target] > rival_logits, rivals)
    confusion = torch.bincount(targets * len(labels) + guesses, minlength=len(labels) ** 2).view(len(labels), -1)
    per_class = []
    recalls = []
    totals = zip(labels, confusion.diag().tolist(), confusion.sum(1).tolist(), confusion.sum(0).tolist(), strict=True)
    for label, hits, support, guessed in totals:
        precision = hits / max(guessed, 1)
        recall = hits / max(support, 1)
        f1 = 2 * hits / max(support + guessed, 1)
        per_class.append({"label": label, "support": support, "precision": precision, "recall": recall, "f1": f1})
        if support:
            recalls.append(recall)
    return Evaluation({"mean_class_accuracy": statistics.fmean(recalls)}, per_class=per_class, confusion=confusion)


def of_several_labels(labels: list[str], logits: Tensor, targets: Tensor) -> Evaluation:
    """`targets` flags each row's classes. A class that no row has is left out of the mean."""
    per_class = []
    precisions = []
    for label, scores, is_present in zip(labels, logits.T, targets.T > 0, strict=True):
        support = int(is_present.sum())
        precision = average_precision(scores, is_present) if support else None
        per_class.append({"label": label, "support": support, "ap": precision})
        if precision is not None:
            precisions.append(precision)
    return Evaluation({"map": statistics.fmean(precisions)} if precisions else {}, per_class=per_class)


def average_precision(scores: Tensor, is_present: Tensor) -> float:
    """The mean, over the rows that have the class, of the precision at each one's score; not interpolated."""
    ranked = scores.nan_to_num(-math.inf).sort().values
    positives = scores[is_present].nan_to_num(-math.inf).sort().values
    at_least_as_high = len(ranked) - torch.searchsorted(ranked, positives)
    hits = len(positives) - torch.searchsorted(positives, positives)
    return (hits.double() / at_least_as_high).mean().item()
