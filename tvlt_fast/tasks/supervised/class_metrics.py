"""Results for each class, from all the scored rows."""

import math
import statistics

import torch
from torch import Tensor

from ..task import Evaluation

MAX_DENSE_CLASSES = 2000  # beyond which the confusion matrix is a sparse tensor


def guess_of(logits: Tensor, target: Tensor) -> Tensor:
    """The class that a row's logits choose. As in `top1`, a tie or a NaN counts against the `target`."""
    rival_logit, rival = logits.index_fill(0, target, -math.inf).max(0)
    return target.where(logits[target] > rival_logit, rival)


def of_one_label(labels: list[str], logits: Tensor, targets: Tensor) -> Evaluation:
    return of_guesses(labels, torch.stack(list(map(guess_of, logits, targets))), targets)


def of_guesses(labels: list[str], guesses: Tensor, targets: Tensor) -> Evaluation:
    """Score each row's guessed class against its true one."""
    classes = len(labels)
    pairs = torch.stack([targets, guesses])
    confusion = torch.sparse_coo_tensor(pairs, torch.ones_like(targets), (classes, classes), check_invariants=True)
    confusion = confusion.coalesce() if classes > MAX_DENSE_CLASSES else confusion.to_dense()
    per_class = []
    recalls = []
    counts = (rows.bincount(minlength=classes).tolist() for rows in (targets[guesses == targets], targets, guesses))
    totals = zip(labels, *counts, strict=True)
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
