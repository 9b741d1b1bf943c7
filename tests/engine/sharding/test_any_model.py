"""Random models, whose workers skip, repeat and recompute other blocks than their peers, learn the same sharded."""

import functools
import itertools
import operator

import pytest
import torch

from sparkdl_sync.engine.comm.collective import Alone
from tests.engine.comm import random_models
from tests.engine.comm.test_random_models import assert_as_plain_torch
from tests.support import call_in_workers

LEVELS = ("optimizer", "all")
CLIPPED = (("clip_norm", 0.05),)


@pytest.fixture(autouse=True)
def one_thread():
    """As in an exact run."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@functools.cache
def unsharded(seed, more):
    return random_models.by_the_engine(seed, "exact", Alone(), "none", more)


def assert_as_unsharded(case, result):
    seed, way, level, more = case
    weights, squared_norm = result
    # The parts in which a reentrant checkpoint gives a gradient are measured one by one.
    is_noise_alike = level != "all" or seed % 2
    if way == "exact":
        assert max(map(abs, map(operator.sub, weights, unsharded(seed, more)[0]))) == 0, case
        assert squared_norm == unsharded(seed, more)[1] or not is_noise_alike, case
    else:
        assert_as_plain_torch(seed, way, weights, squared_norm if is_noise_alike else unsharded(seed, more)[1])


def cases(seeds):
    ways = [("exact", ()), ("exact", CLIPPED), ("float32", ())]
    return [(seed, way, level, more) for seed, level, (way, more) in itertools.product(seeds, LEVELS, ways)]


def test_on_one_worker():
    for seed, way, level, more in cases(range(12)):
        assert_as_unsharded((seed, way, level, more), random_models.by_the_engine(seed, way, Alone(), level, more))


@pytest.mark.parametrize(
    ("workers", "backend", "kind", "seeds"),
    [
        (2, "horovod", "HorovodRing", range(2)),
        (3, "torch", "TorchGroup", range(2, 5)),
        (5, "torch", "ThreePhase", range(5, 10)),
    ],
)
def test_on_several_workers(workers, backend, kind, seeds):
    """A step has four micro-batches, so three workers have unequal shares, and the fifth has none."""
    first, *others = call_in_workers(workers, random_models.in_a_gang, (backend, kind == "ThreePhase", cases(seeds)))
    assert others == [first] * (workers - 1)
    assert first[0] == kind
    for case, result in zip(cases(seeds), first[1], strict=True):
        assert_as_unsharded(case, result)
