import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.errors import UsageError
from sparkdl_sync.schedule.noise import NoiseScale, next_batch
from sparkdl_sync.schedule.rates import learning_rate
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
