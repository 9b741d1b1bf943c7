"""The built-in metrics equal scikit-learn's, with ties and weights."""

import math

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn.metrics import precision_recall_fscore_support, roc_auc_score

from sparkdl_sync.tasks.metrics import ClassCounts, auc, count_classes, count_flags

CASES = {"seed": st.integers(0, 2**32 - 1), "rows": st.integers(4, 40), "classes": st.integers(2, 4)}


def scores_by_sklearn(labels, predictions, weights, average):
    found = precision_recall_fscore_support(
        labels, predictions, sample_weight=weights, average=average, zero_division=0
    )
    scores = dict(zip(("precision", "recall", "f1"), found, strict=False))
    _, recalls, _, rows = precision_recall_fscore_support(labels, predictions, sample_weight=weights, zero_division=0)
    return pytest.approx(scores | {"min_recall": recalls[rows > 0].min()})


@given(**CASES)
def test_rows_of_one_class(seed, rows, classes):
    random = np.random.default_rng(seed)
    labels, predictions = random.integers(classes, size=(2, rows))
    weights = random.uniform(0.1, 3, rows)
    counts = count_classes(*map(torch.tensor, (labels, predictions, weights)), classes)
    ours = ClassCounts(*counts.numpy()).scores(1 if classes == 2 else None)
    assert ours == scores_by_sklearn(labels, predictions, weights, "binary" if classes == 2 else "macro")


@given(**CASES)
def test_rows_of_several_labels(seed, rows, classes):
    random = np.random.default_rng(seed)
    labels, predictions = random.random((2, rows, classes)) < 0.5
    assume(labels.any(0).all() and not labels.all(0).any())
    weights = random.uniform(0.1, 3, rows)
    counts = count_flags(*map(torch.tensor, (labels, predictions, weights)))
    ours = ClassCounts(*counts.numpy()).scores()
    assert ours == scores_by_sklearn(labels, predictions, weights, "macro")
    tied = random.integers(5, size=labels.shape) / 4
    assert auc(tied, labels, weights) == pytest.approx(roc_auc_score(labels, tied, sample_weight=weights))


def test_auc_is_no_number_where_only_one_class_occurs():
    assert math.isnan(auc(np.array([[0.3, 0.7]]), np.array([[False, True]]), np.ones(1), positive=1))
