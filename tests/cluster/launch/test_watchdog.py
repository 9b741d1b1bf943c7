import pytest

from sparkdl_sync.cluster.launch.gang import Monitoring
from sparkdl_sync.cluster.launch.recovery import Retries
from sparkdl_sync.cluster.launch.watchdog import Pace, Watchdog
from sparkdl_sync.errors import WorkerError, WorkerLostError
from tests.cluster.launch import workers
from tests.cluster.launch.messages import beat
from tests.support import call_in_workers


def first_stall(beat_at, seconds, ranks=3, limit=10):
    """`beat_at(rank, second)` gives what differs from a worker that has done one batch, or None for silence."""
    watchdog = Watchdog(ranks, limit, 0)
    for now in range(seconds):
        for rank in range(ranks):
            if (fields := beat_at(rank, now)) is not None:
                watchdog.see(rank, beat(**fields), now)
        if stall := watchdog.stall(now):
            return now, stall.rank
    return None


@pytest.mark.parametrize("culprit", range(3))
def test_the_rank_that_has_not_reached_the_exchange_or_is_silent_is_named(culprit):
    assert first_stall(lambda rank, now: {"exchanges": 4 if rank == culprit else 5}, 99) == (10, culprit)
    assert first_stall(lambda rank, now: None if rank == culprit and now else {}, 99) == (10, culprit)


def test_a_long_evaluation_checkpoint_or_start_is_not_a_stall():
    assert first_stall(lambda rank, now: {"batches": 1 + now // 5} if rank == 2 else {}, 1000) is None
    assert first_stall(lambda rank, now: {"is_excused": rank == 0 and now <= 500}, 1000)[0] == 510
    assert first_stall(lambda rank, now: {"batches": 0}, 1000)[0] == 50


def test_slow_batches_raise_the_limit_and_an_excuse_does_not_last_for_ever():
    assert first_stall(lambda rank, now: {"batches": 2 if now >= 8 else 1}, 1000)[0] == 88
    assert first_stall(lambda rank, now: {"is_excused": True}, 4000)[0] == 3609


def test_a_hung_worker_is_ended_and_its_stack_is_shown():
    with pytest.raises(WorkerLostError, match=r"(?s)\(rank 1\) is behind.*workers\.py.* in hang_here") as caught:
        call_in_workers(2, workers.hang, monitoring=Monitoring(stall_seconds=1))
    assert caught.value.rank == 1


@pytest.mark.parametrize(("cost", "slow"), [(lambda now: 3, {2: 3}), (lambda now: 3 if now < 54 else 1, {})])
def test_only_a_worker_that_is_always_slow_is_named(cost, slow):
    pace = Pace(3)
    busy = 0
    for now in range(1, 60):
        busy += cost(now)
        # Rank 0 has two lanes, and so twice the work.
        for rank, (seconds, count) in enumerate([(2 * now, 2 * now), (now, now), (busy, now)]):
            pace.see(rank, beat(busy_seconds=seconds, micro_batches=count), now)
    assert pace.slow() == slow


def test_progress_renews_the_budget_and_crashes_have_a_smaller_one():
    retries = Retries(5)
    lost = WorkerLostError("gone")
    for step in range(50):
        assert [retries.delay_after(lost, step) for _ in range(5)] == [0, 0, 0, 1, 2]
    with pytest.raises(WorkerError, match=r"gone\nGave up: recovery\.retries=5"):
        retries.delay_after(lost, 49)
    for _ in range(2):
        retries.delay_after(WorkerLostError("segfault", crashed=True), 50)
    with pytest.raises(WorkerError, match="3 crashes"):
        retries.delay_after(WorkerLostError("segfault", crashed=True), 50)
