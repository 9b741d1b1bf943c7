import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.errors import UsageError
from sparkdl_sync.schedule.noise import NoiseScale, next_batch
from sparkdl_sync.schedule.rates import learning_rate, rate_of_step
from sparkdl_sync.schedule.steps import Geometry


@given(st.integers(1, 300), st.integers(1, 4), st.integers(1, 4), st.sets(st.integers(1, 60), max_size=4))
def test_steps_cover_every_micro_batch_of_every_epoch_once_however_the_batch_grows(samples, micro, epochs, after):
    growth = [(step, micro * 2**number) for number, step in enumerate(sorted(after), 1)]
    geometry = Geometry(samples, micro, micro, 1).grown(growth)
    steps = list(geometry.steps(0, geometry.total_steps(epochs, None)))
    covered = [(step.epoch, j) for step in steps for j in step.micro_batches]
    assert covered == [(epoch, j) for epoch in range(epochs) for j in range(-(-samples // micro))]
    assert sum(step.samples for step in steps) == epochs * samples
    for step in steps:
        assert step.batch_size == micro * 2 ** sum(step.number > earlier for earlier in after)
        assert step.samples == step.batch_size or step.ends_epoch


@pytest.mark.parametrize(
    ("noise", "count", "largest", "samples", "expected"),
    [
        (128, 25, 999, 9999, 128),
        (127, 25, 999, 9999, 64),
        (999, 9, 999, 9999, 64),
        (999, 25, 64, 9999, 64),
        (999, 25, 999, 999, 64),
    ],
)
def test_the_batch_doubles_within_the_noise_scale_and_its_limits(noise, count, largest, samples, expected):
    assert next_batch(64, NoiseScale(1.0, noise, count), largest, samples) == expected


def test_auto_starts_from_the_base_batch_and_the_rate_follows_the_batch():
    config = resolve("imagenet-1h", {"batch_size": "auto"})
    assert (config.batch_size, config.lane_count) == (256, 256)
    assert [learning_rate(config, 10, size) for size in (256, 2048)] == pytest.approx([0.1, 0.8])
    with pytest.raises(UsageError, match="without compression=powersgd"):
        resolve("imagenet-1h", {"batch_size": "auto", "compression": "powersgd"})


@given(
    st.sampled_from(["steps", "cosine", "polynomial"]),
    st.sampled_from(["linear", "sqrt"]),
    st.sets(st.integers(1, 80), max_size=3),
)
def test_a_rate_that_has_begun_to_fall_never_rises_however_the_batch_grows(decay, scaling, after):
    settings = {"batch_size": "auto", "epochs": 6, "lr.decay": decay, "lr.scaling": scaling}
    config = resolve("small-images", settings | ({"lr.decay_fractions": [0.3, 0.6]} if decay == "steps" else {}))
    growth = [(step, 128 * 2**number) for number, step in enumerate(sorted(after), 1)]
    geometry = Geometry(4096, 32, 128, 1).grown(growth)
    rates = [rate_of_step(config, geometry, step) for step in geometry.steps(0, geometry.total_steps(6, None))]
    falling = rates[next(at for at in range(1, len(rates)) if rates[at] < rates[at - 1]) :]
    assert falling == sorted(falling, reverse=True)


def test_growth_raises_the_rate_before_the_first_decay_and_leaves_it_alone_after():
    config = resolve("small-images", {"batch_size": "auto", "epochs": 10})
    # An epoch has 40 steps at first and 20 after the second epoch, so step 190 is in the eighth.
    geometry = Geometry(5120, 32, 128, 1).grown([(80, 256), (190, 512)])
    rates = {step.number: rate_of_step(config, geometry, step) for step in geometry.steps(0, 191)}
    assert [rates[number] for number in (80, 81, 190, 191)] == pytest.approx([0.1, 0.2, 0.02, 0.02])
