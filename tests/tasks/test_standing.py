"""What counts as chance, and what as well above it."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from sparkdl_sync.engine.evaluation import Evaluation
from sparkdl_sync.formats.outputs import Outputs, numbered
from sparkdl_sync.tasks.metrics import count_classes, count_flags
from sparkdl_sync.tasks.standing import standing_of


def verdict(outputs, rows, counts=None, sample=None):
    sampled = {} if sample is None else {"sample": torch.tensor(np.stack([*sample, np.ones(rows)], 1)).float()}
    standing = standing_of(outputs, Evaluation({"count": rows}, counts, sampled))
    return "chance" if standing.chance else "learned" if standing.has_learned else "between"


def of_classes(labels, logits):
    probabilities = torch.tensor(logits).softmax(1).numpy()
    outputs = Outputs(kind="classes", classes=numbered(logits.shape[1]))
    return verdict(outputs, len(labels), sample=[labels, probabilities.argmax(1), probabilities.max(1)])


@pytest.mark.parametrize("shares", [[0.96, 0.04], [0.5, 0.5], [0.9, 0.05, 0.05], [0.1] * 10])
def test_a_model_that_ranks_well_is_not_at_chance_though_it_always_names_one_class(shares):
    random = np.random.default_rng(0)
    labels = random.choice(len(shares), 1000, p=shares)
    noise = 0.03 * random.normal(size=(1000, len(shares)))
    first = np.eye(len(shares))[0]
    logits = noise + 0.12 * np.eye(len(shares))[labels] + first
    assert not logits.argmax(1).any()
    assert roc_auc_score(labels == 0, torch.tensor(logits).softmax(1)[:, 0]) > 0.97
    assert of_classes(labels, logits) == "learned"
    assert of_classes(labels, noise + first) == "chance"


@given(seed=st.integers(0, 2**32 - 1), rows=st.integers(1, 300), classes=st.integers(2, 5))
def test_guesses_are_never_well_above_chance(seed, rows, classes):
    random = np.random.default_rng(seed)
    assert of_classes(random.integers(classes, size=rows), random.normal(size=(rows, classes))) != "learned"


@pytest.mark.parametrize(
    ("factor", "shift", "expected"),
    [
        (1, 0, "learned"),
        (3, 5, "learned"),
        (0, 2, "chance"),
        (1e-4, 0, "chance"),
        (1e3, 0, "chance"),
        (-1, 0, "chance"),
    ],
)
def test_a_regression_may_overshoot_as_a_quantile_does_but_neither_vanish_nor_explode(factor, shift, expected):
    truth, noise = np.random.default_rng(0).normal(size=(2, 200))
    assert verdict(Outputs(kind="regression"), 200, sample=[truth + 0.3 * noise, factor * truth + shift]) == expected


def test_no_labels_and_all_background_are_at_chance():
    labels = torch.rand(200, 8, generator=torch.Generator().manual_seed(0)) < 0.05
    for predictions, expected in ((labels, "learned"), (labels & False, "chance"), (labels | True, "chance")):
        assert verdict(Outputs(kind="labels"), 200, count_flags(labels, predictions, torch.ones(200))) == expected
        counts = count_classes(labels.flatten().long(), predictions.flatten().long(), torch.ones(1600), 2)
        assert verdict(Outputs(kind="positions"), 200, counts) == expected
