"""Compares a validation with chance, which is what a model scores if it ignores its input.

Each score is scaled as a lift: 0 is chance, and 1 is perfect.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from sparkdl_sync.engine.evaluation import Evaluation
from sparkdl_sync.formats.outputs import Outputs
from sparkdl_sync.runs.diagnosis import Standing
from sparkdl_sync.tasks import metrics
from sparkdl_sync.tasks.metrics import Floats
from sparkdl_sync.tasks.supervised import SAMPLE

_ERRORS_OF_LUCK = 3
_ERRORS_OF_A_FALL = 2.5
_MOST_OVERSHOOT = 10


class _Scale(NamedTuple):
    """A lift is at chance within what luck gives, taken to lie between `least` and `most`.

    It is well above chance if it exceeds that by `fall`, and by so many standard errors that noise is never a fall.
    """

    least: float
    most: float
    fall: float

    def judged(self, lift: float, error: float, evidence: str) -> Standing:
        ceiling = min(max(_ERRORS_OF_LUCK * error, self.least), self.most)
        is_well_above = lift > ceiling + max(self.fall, _ERRORS_OF_A_FALL * error)
        return Standing(evidence if lift <= ceiling else None, bool(is_well_above))


_ACCURACY = _Scale(0, 0.25, fall=0.25)
_RANKING = _Scale(0.2, 0.4, fall=0.4)  # An AUC up to 0.6 is at chance, and one over 0.8 may be well above it.
_AGREEMENT = _Scale(0.02, 0.05, fall=0.45)


def standing_of(outputs: Outputs, evaluation: Evaluation) -> Standing:
    """Only the first worker has all that this needs."""
    if outputs.are_positions or outputs.are_flags:
        return _of_counts(evaluation, are_flags=outputs.are_flags)
    if SAMPLE not in evaluation.sample:
        return Standing()
    sample = evaluation.sample[SAMPLE].double().numpy()
    sample = sample[sample[:, -1] > 0]
    if not len(sample) or not np.isfinite(sample).all() or not np.ptp(sample[:, 0]):
        return Standing()
    if outputs.are_numbers:
        return _of_numbers(*sample.T)
    return _of_classes(sample, len(outputs.classes), evaluation.metrics.get("auc", 0))


def _of_classes(sample: Floats, classes: int, measured_auc: float) -> Standing:
    """With one large class, a useful model may be no more accurate than a guess. It still ranks the rows."""
    labels, predictions, confidences, weights = sample.T
    rows = _effective_rows(weights)
    accuracy = np.average(labels == predictions, weights=weights)
    guess = np.bincount(labels.astype(int), weights).max() / weights.sum()
    evidence = f"Accuracy is at chance: it is {accuracy:.1%}, and always naming the commonest class gives {guess:.1%}."
    by_accuracy = _ACCURACY.judged((accuracy - guess) / (1 - guess), math.sqrt(guess / (1 - guess) / rows), evidence)

    favourite = np.bincount(predictions.astype(int)).argmax()
    scores = np.where(predictions == favourite, confidences, (1 - confidences) / (classes - 1))
    has_it = labels == favourite
    if not has_it.any():
        return by_accuracy
    auc = max(metrics.auc(scores[:, None], has_it[:, None], weights), measured_auc)
    error = math.sqrt((1 / _effective_rows(weights[has_it]) + 1 / _effective_rows(weights[~has_it])) / 3)
    by_ranking = _RANKING.judged(2 * auc - 1, error, evidence)
    return Standing(by_accuracy.chance and by_ranking.chance, by_accuracy.has_learned or by_ranking.has_learned)


def _of_numbers(labels: Floats, predictions: Floats, weights: Floats) -> Standing:
    """The share of the variance that is explained."""
    (of_labels, shared), (_, of_predictions) = np.cov(labels, predictions, aweights=weights)
    explained = (2 * shared - of_predictions) / of_labels
    # A model of a high quantile overshoots on purpose, so it is judged by its correlation.
    if shared > 0 and of_labels < of_predictions < _MOST_OVERSHOOT**2 * of_labels:
        explained = shared**2 / (of_labels * of_predictions)
    evidence = "The predictions are at chance: they explain no more of the label than a constant does."
    return _AGREEMENT.judged(explained, 2 / math.sqrt(_effective_rows(weights)), evidence)


def _of_counts(evaluation: Evaluation, *, are_flags: bool) -> Standing:
    """Cohen's kappa, over all labels or all positions."""
    labelled, predicted, right = evaluation.counts.numpy()
    rows = evaluation.metrics["count"]
    if not labelled.any():
        return Standing()
    total = max(rows, labelled.max(), predicted.max()) if are_flags else labelled.sum()
    by_luck = (labelled * predicted).sum() / total
    room = (labelled + predicted).sum() / 2 - by_luck
    if room <= 0:
        return Standing()
    evidence = "The predictions are at chance: they agree with the labels no more than guesses would."
    return _AGREEMENT.judged((right.sum() - by_luck) / room, 1 / math.sqrt(rows), evidence)


def _effective_rows(weights: Floats) -> float:
    return float(weights.sum() ** 2 / np.square(weights).sum())
