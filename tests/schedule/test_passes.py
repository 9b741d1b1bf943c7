from hypothesis import given
from hypothesis import strategies as st

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.schedule.passes import passes
from sparkdl_sync.schedule.shares import Deal
from sparkdl_sync.schedule.steps import Geometry


@given(st.integers(1, 300), st.integers(2, 12), st.integers(1, 5), st.integers(1, 6), st.integers(1, 10))
def test_a_steps_passes_hold_each_micro_batch_once_and_the_measured_one_alone(samples, count, workers, most, number):
    config = RunConfig(batch_size=4 * count, micro_batch=4, noise_every=2)
    geometry = Geometry.of(config, samples)
    step = geometry.step(number)
    shares = [Deal.even(geometry.lanes, workers).share(step.micro_batches, rank) for rank in range(workers)]
    taken = [list(each) for share in shares for each in passes(config, step, share, most)]
    assert sorted(micro for each in taken for micro in each) == list(step.micro_batches)
    assert all(0 < len(each) <= most for each in taken)
    if number % 2 == 0 and step.samples == 4 * count:
        assert [step.micro_batches[0]] in taken
