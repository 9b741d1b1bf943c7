import hashlib
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkdl_sync.schedule import draws
from sparkdl_sync.schedule.order import EpochOrder, evaluation_share
from sparkdl_sync.schedule.shares import Deal
from sparkdl_sync.schedule.steps import Geometry

IMAGENET = 1_281_167
group_rows = st.lists(st.integers(1, 40), min_size=1, max_size=40)


@st.composite
def plans(draw):
    rows, micro, per_step = draw(group_rows), draw(st.integers(1, 50)), draw(st.integers(1, 9))
    return Geometry(sum(rows), micro, micro * per_step, draw(st.integers(1, per_step))), rows


def epoch_of(geometry, rows, seed=0, epoch=0, whole=False):
    order = EpochOrder(geometry, rows, seed, epoch, whole=whole)
    return [order.micro_batch(j).samples.tolist() for j in range(geometry.micro_batches)]


@given(plans(), st.integers(0, 2**63 - 1), st.integers(0, 100), st.booleans())
def test_an_epoch_has_every_sample_once_and_only_its_last_micro_batch_is_short(plan, seed, epoch, whole):
    geometry, rows = plan
    batches = epoch_of(geometry, rows, seed, epoch, whole)
    assert sorted(sample for batch in batches for sample in batch) == list(range(sum(rows)))
    assert all(len(batch) == geometry.micro_batch for batch in batches[:-1])


@given(plans(), st.data())
def test_a_micro_batch_is_the_same_whatever_was_asked_for_before_it(plan, data):
    geometry, rows = plan
    in_order, order = epoch_of(geometry, rows), EpochOrder(geometry, rows, 0, 0, whole=False)
    for j in data.draw(st.lists(st.integers(0, geometry.micro_batches - 1), max_size=20)):
        assert order.micro_batch(j).samples.tolist() == in_order[j]


@given(plans(), st.integers(1, 9))
def test_workers_share_each_step_without_gap_or_overlap(plan, workers):
    geometry, _ = plan
    steps = list(geometry.steps(0, 2 * geometry.steps_per_epoch))
    for step in steps:
        shares = [Deal.even(geometry.lanes, workers).share(step.micro_batches, rank) for rank in range(workers)]
        assert sorted(j for share in shares for j in share) == list(step.micro_batches)
    assert [j for step in steps for j in step.micro_batches] == 2 * list(range(geometry.micro_batches))
    assert sum(step.samples for step in steps) == 2 * geometry.samples
    assert sum(step.ends_epoch for step in steps) == 2


@given(group_rows, st.integers(1, 50), st.integers(1, 9))
def test_evaluation_has_the_same_batches_for_any_number_of_workers(rows, size, workers):
    batches = [b.samples.tolist() for rank in range(workers) for b in evaluation_share(rows, size, rank, workers)]
    assert batches == [list(range(sum(rows)))[start : start + size] for start in range(0, sum(rows), size)]


@pytest.mark.parametrize("whole", [False, True])
def test_seed_and_epoch_each_change_the_order(whole):
    geometry, rows = Geometry(1000, 10, 40, 4), [50] * 20
    orders = [epoch_of(geometry, rows, seed, epoch, whole) for seed, epoch in [(0, 0), (0, 1), (1, 0)]]
    assert len({frozenset(map(frozenset, order)) for order in orders}) == 3


def test_imagenet_is_planned_in_little_memory_and_each_row_group_is_read_about_once():
    rows = [110] * (IMAGENET // 110) + [IMAGENET % 110]
    geometry = Geometry(IMAGENET, 32, 8192, 256)
    seen, reads = np.zeros(IMAGENET, np.uint8), set()
    tracemalloc.start()
    order = EpochOrder(geometry, rows, 0, 0, whole=False)
    for j in range(geometry.micro_batches):
        batch = order.micro_batch(j)
        seen[batch.samples] += 1
        reads.update((batch.lane, group) for group in batch.window)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (seen == 1).all()
    assert len(reads) < 1.05 * len(rows)
    assert peak < 10e6


def test_the_generator_is_splitmix64():
    # The published first outputs for the seed 1234567.
    expected = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert draws.splitmix(1234567, np.arange(3)).tolist() == expected


def test_draws_are_uniform_and_unrelated():
    numbers = draws.uniform(5, np.arange(50_000), 3)
    assert np.histogram(numbers, 10, (0, 1))[0] == pytest.approx([15_000] * 10, rel=0.03)
    assert np.abs(np.corrcoef(np.c_[numbers[1:], numbers[:-1]].T) - np.eye(6)).max() < 0.02


def test_the_order_that_stored_runs_rely_on_does_not_change():
    geometry, rows = Geometry(997, 8, 40, 5), [50] * 19 + [47]
    text = repr([epoch_of(geometry, rows, 3, 2, whole) for whole in (False, True)])
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == "f068376a16b3d832"
