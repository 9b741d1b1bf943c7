import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkdl_sync.cluster.launch.launcher import Request
from sparkdl_sync.cluster.spark import preflight
from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.errors import UsageError
from sparkdl_sync.schedule.footprint import Footprint, Memory, dealt

SIZES = st.lists(st.integers(1, 500).map(lambda mb: mb * 2**20), min_size=1, max_size=30).map(tuple)
ADAMW = resolve("custom", {"optimizer.name": "adamw"})


@given(SIZES, st.integers(1, 9))
def test_no_owner_has_more_than_another_but_for_its_smallest_tensor(sizes, workers):
    shares = [
        [s for s, owner in zip(sizes, dealt(sizes, workers), strict=True) if owner == rank] for rank in range(workers)
    ]
    assert all(sum(share) - min(share) <= min(map(sum, shares)) for share in shares if share)


@given(SIZES, st.integers(1, 20_000))
def test_the_fewest_workers_are_accepted_and_one_less_are_refused(sizes, mb):
    footprint, memory = Footprint(ADAMW, sizes), Memory(mb, is_gpu=True)
    fewest = footprint.fewest_workers(memory)
    if fewest:
        assert footprint.state_mb(footprint.level(memory, fewest), fewest, is_gpu=True) <= mb
    if fewest != 1:
        with pytest.raises(UsageError, match="It needs" if fewest else "No number of workers"):
            footprint.level(memory, fewest - 1 if fewest else 100)


def test_the_state_of_the_zero_papers_example():
    """7.5 billion parameters on 64 GPUs take 120 GB each, and 1.9 GB at its last stage. Ours adds what is in use."""
    footprint = Footprint(ADAMW, (4 * 7_500_000_000 // 640,) * 640)
    whole, own = (footprint.state_mb(level, 64, is_gpu=True) * 2**20 / 1e9 for level in ("none", "all"))
    assert (whole, own) == pytest.approx((120, 1.9 + 4 * 0.047), rel=0.02)


@pytest.mark.parametrize(("workers", "problem"), [(2, "It needs 5 workers of that size"), (5, None)])
def test_yarn_is_not_asked_for_workers_among_whom_the_state_does_not_fit(workers, problem):
    """8 GB of state, and 2 GB of room in each container."""
    request = Request(workers, 8, "cpu", lambda *_: 1400, footprint=Footprint(ADAMW, (2**24,) * 128))
    settings = {"spark.master": "yarn", "spark.executor.instances": "8", "spark.executor.memoryOverhead": "3g"}
    found = preflight.problems(settings, {}, request)
    assert problem in found[0] if problem else not found


def test_a_stated_memory_is_checked_for_cpus_once_the_job_is_known_to_have_no_gpu():
    """The best weights are a fifth copy on a CPU, and are on the host of a GPU."""
    config = resolve("custom", {"optimizer.name": "adamw", "best": "loss", "device_memory_mb": 4500})
    request = Request(1, 8, "auto", footprint=Footprint(config, (2**24,) * 64))
    request.require_fit(cuda=True)
    with pytest.raises(UsageError, match="take 5 GB on each"):
        preflight.check({"spark.master": "spark://localhost:7077"}, request)


@pytest.mark.parametrize(("frozen", "is_in_vain"), [((2**28, 2**20), True), ((2**22,) * 64, False)])
def test_sharding_that_saves_nothing_says_so(frozen, is_in_vain):
    """A tensor in use is whole on every worker, besides its owner's copy."""
    said = Footprint(ADAMW, (2**20,), frozen=frozen).announcement("all", Memory(8000, is_gpu=True), 2)
    assert ("saves nothing" in said) == is_in_vain
