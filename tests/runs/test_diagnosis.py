import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.runs.diagnosis import Chance, Diagnosis

TEN_CLASSES = Chance.of([1000] * 10, has_usual_loss=True)


def warnings_after(history, recipe="small-images", chance=TEN_CLASSES, **settings):
    """Each epoch of the history is its noise scale, its accuracy and its loss."""
    diagnosis = Diagnosis(resolve(recipe, settings), chance)
    for epoch, (noise, top1, loss) in enumerate(history, 1):
        diagnosis.see({"kind": "step", "step": 30 * epoch, "epoch": epoch} | ({"noise_scale": noise} if noise else {}))
        diagnosis.see({"kind": "validation", "metrics": {"val_top1": top1, "val_loss": loss}})
    return diagnosis.warnings


# These noise scales are from the middle and the end of real runs on Fashion-MNIST. Those with a warning ended badly.
@pytest.mark.parametrize(
    ("optimizer", "batch_size", "noise", "kinds"),
    [
        ("sgd", 2048, (21, 34), ["batch"]),
        ("sgd", 1024, (76, 221), []),
        ("muon", 4096, (138, 253), []),
        ("muon", 8192, (82, 128), []),
        ("muon", 8192, (49, 76), []),
        ("lamb", 4096, (52, 60), []),
        ("lamb", 8192, (46, 50), ["batch"]),
        ("lars", 4096, (166, 292), []),
        ("lars", 8192, (11, 13), ["batch"]),
    ],
)
def test_only_a_batch_that_trains_badly_is_called_too_large(optimizer, batch_size, noise, kinds):
    recipe = "small-images" if optimizer == "sgd" else "fast-images"
    settings = {"optimizer.name": optimizer, "batch_size": batch_size, "epochs": 2}
    epochs = [(value, 0.8, 0.5) for value in noise]
    for done in (1, 2):
        assert list(warnings_after(epochs[:done], recipe, **settings)) == kinds


def test_the_batch_that_the_rate_was_chosen_for_is_never_too_large():
    assert not warnings_after([(1, 0.8, 0.5)], epochs=1)


@given(st.integers(5, 256), st.floats(0.01, 100))
def test_the_advised_batch_is_smaller_and_valid(micro_batches, noise):
    text = warnings_after([(noise, 0.1, 2.31)], batch_size=32 * micro_batches, epochs=1)["chance"]
    advised = int(text.partition("new run with batch_size=")[2].partition(",")[0])
    assert 128 <= resolve("small-images", {"batch_size": advised}).batch_size < 32 * micro_batches


@pytest.mark.parametrize(
    ("noise", "words"),
    [(20, "batch is the likely cause"), (5000, "batch is not to blame"), (None, "a smaller batch_size, a lower lr")],
)
def test_a_fall_to_chance_is_told_at_once_with_its_cause(noise, words):
    warnings = warnings_after([(noise, 0.8, 0.5), (noise and 1e6, 0.1, math.log(10))], batch_size=4096)
    assert words in warnings["chance"]


def test_a_slow_start_is_no_collapse_and_a_recovery_ends_the_warning():
    stuck = (None, 0.1, 2.4)
    assert not warnings_after([stuck] * 3)
    assert list(warnings_after([stuck] * 4)) == ["chance"]
    assert not warnings_after([stuck] * 4 + [(None, 0.4, 1.5)])


def test_with_a_rare_class_the_loss_tells_a_useful_model_from_a_guess():
    chance = Chance.of([9900, 100], has_usual_loss=True)
    assert chance.loss == pytest.approx(0.0560, abs=1e-4)
    assert not warnings_after([(None, 0.99, 0.03)], chance=chance, epochs=1)
    assert list(warnings_after([(None, 0.99, 0.056)], chance=chance, epochs=1)) == ["chance"]


def test_with_a_users_loss_only_a_fall_counts():
    chance = Chance.of([50, 50], has_usual_loss=False)
    assert not warnings_after([(None, 0.5, 9)], chance=chance, epochs=1)
    assert list(warnings_after([(None, 0.9, 0.1), (None, 0.5, 0.1)], chance=chance)) == ["chance"]
