import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.runs.diagnosis import Diagnosis, Standing

GOOD = Standing(None, has_learned=True)
STUCK = Standing("Accuracy is at chance.")
FALLEN = STUCK._replace(has_learned=True)


def warnings_after(history, recipe="small-images", should_be_accurate=True, **settings):
    """Each epoch of the history is its noise scale and its standing."""
    diagnosis = Diagnosis(resolve(recipe, settings), should_be_accurate=should_be_accurate)
    for epoch, (noise, standing) in enumerate(history, 1):
        diagnosis.see({"kind": "step", "step": 30 * epoch, "epoch": epoch} | ({"noise_scale": noise} if noise else {}))
        diagnosis.see({"kind": "validation"} | standing._asdict())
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
    epochs = [(value, GOOD) for value in noise]
    for done in (1, 2):
        assert list(warnings_after(epochs[:done], recipe, **settings)) == kinds


def test_the_batch_that_the_rate_was_chosen_for_is_never_too_large():
    assert not warnings_after([(1, GOOD)], epochs=1)


@given(st.integers(5, 256), st.floats(0.01, 100))
def test_the_advised_batch_is_smaller_and_valid(micro_batches, noise):
    text = warnings_after([(noise, STUCK)], batch_size=32 * micro_batches, epochs=1)["chance"]
    advised = int(text.partition("new run with batch_size=")[2].partition(",")[0])
    assert 128 <= resolve("small-images", {"batch_size": advised}).batch_size < 32 * micro_batches


@pytest.mark.parametrize(
    ("noise", "words"),
    [(20, "batch is the likely cause"), (5000, "batch is not to blame"), (None, "a smaller batch_size, a lower lr")],
)
def test_a_fall_to_chance_is_told_at_once_with_its_cause(noise, words):
    warnings = warnings_after([(noise, GOOD), (noise and 1e6, FALLEN)], batch_size=4096)
    assert words in warnings["chance"]


def test_a_slow_start_is_no_collapse_and_a_recovery_ends_the_warning():
    stuck = (None, STUCK)
    assert not warnings_after([stuck] * 3)
    assert list(warnings_after([stuck] * 4)) == ["chance"]
    assert not warnings_after([stuck] * 4 + [(None, Standing())])


def test_with_a_users_loss_only_a_fall_counts():
    assert not warnings_after([(None, STUCK)], should_be_accurate=False, epochs=1)
    assert list(warnings_after([(None, GOOD), (None, FALLEN)], should_be_accurate=False)) == ["chance"]
