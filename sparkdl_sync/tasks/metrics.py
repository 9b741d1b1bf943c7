"""The built-in metrics that are no means over rows. Rows may have weights.

Each is about the class with the index `positive`, or else is the mean over the classes.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Floats = NDArray[np.float64]
# Multiples of this add up without rounding, and so to the same for any number of workers.
_LEAST_WEIGHT = 2.0**-24


def count_classes(labels: Tensor, predictions: Tensor, weights: Tensor, classes: int) -> Tensor:
    """Give the `ClassCounts` of rows that have one class each, as the rows of one tensor."""
    weights = _coarse(weights)
    indices = torch.cat([labels, predictions + classes, labels + 2 * classes])
    amounts = torch.cat([weights, weights, weights * (labels == predictions)])
    return weights.new_zeros(3 * classes).index_add_(0, indices, amounts).view(3, classes)


def count_flags(labels: Tensor, predictions: Tensor, weights: Tensor) -> Tensor:
    """Do the same for rows that have a flag for each class."""
    return (torch.stack([labels, predictions, labels & predictions]) * _coarse(weights)[:, None]).sum(1)


def _coarse(weights: Tensor) -> Tensor:
    return (weights.double() / _LEAST_WEIGHT).round_() * _LEAST_WEIGHT


class ClassCounts(NamedTuple):
    """For each class, the weight of the rows that have it, of those that are given it, and of those that do both."""

    labelled: Floats
    predicted: Floats
    right: Floats

    def scores(self, positive: int | None = None) -> dict[str, float]:
        """Give precision, recall, F1 and the worst recall. A class that is neither seen nor predicted is left out."""
        counted = np.flatnonzero(self.labelled + self.predicted) if positive is None else [positive]
        totals = {"precision": self.predicted, "recall": self.labelled, "f1": (self.predicted + self.labelled) / 2}
        shares = {name: self.right / np.where(total > 0, total, 1) for name, total in totals.items()}
        scores = {name: float(share[counted].mean()) if len(counted) else 0.0 for name, share in shares.items()}
        return scores | {"min_recall": float(min(shares["recall"][self.labelled > 0], default=0))}

    def mean_iou(self) -> float:
        """Give the mean intersection over union of the classes that occur or are predicted."""
        union = self.labelled + self.predicted - self.right
        return float(np.mean(self.right[union > 0] / union[union > 0])) if union.any() else 0.0


def _above_thresholds(scores: Floats, is_positive: NDArray[np.bool_], weights: Floats) -> tuple[Floats, Floats]:
    """Give the weight of the negative rows, and that of the positive, which reach each score from the highest down."""
    descending, ranks = np.unique(-scores, return_inverse=True)
    false, true = (np.bincount(ranks, weights * rows, len(descending)) for rows in (~is_positive, is_positive))
    return np.append(0, false.cumsum()), np.append(0, true.cumsum())


def roc_curve(scores: Floats, is_positive: NDArray[np.bool_], weights: Floats) -> tuple[Floats, Floats] | None:
    """Give the false and the true positive rate at each threshold, or None if only one kind of row occurs."""
    false, true = _above_thresholds(scores, is_positive, weights)
    return (false / false[-1], true / true[-1]) if false[-1] and true[-1] else None


def auc(scores: Floats, has_class: NDArray[np.bool_], weights: Floats, positive: int | None = None) -> float:
    """Give the area under the ROC curve, of each class against the rest. It is NaN if no class has a curve."""
    counted = range(scores.shape[1]) if positive is None else [positive]
    curves = filter(None, (roc_curve(scores[:, index], has_class[:, index], weights) for index in counted))
    areas = [(np.diff(false) * (true[1:] + true[:-1]) / 2).sum() for false, true in curves]
    return float(np.mean(areas)) if areas else float("nan")


def average_precision(
    scores: Floats, has_class: NDArray[np.bool_], weights: Floats, positive: int | None = None
) -> float:
    """Give the mean precision at the scores of a class's rows. A class that no row has does not count."""
    counted = range(scores.shape[1]) if positive is None else [positive]
    counts = (_above_thresholds(scores[:, index], has_class[:, index], weights) for index in counted)
    areas = [np.diff(true) @ (true[1:] / (true + false)[1:]) / true[-1] for false, true in counts if true[-1]]
    return float(np.mean(areas)) if areas else float("nan")
