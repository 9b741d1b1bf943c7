"""Shared, tied, unused, frozen and checkpointed blocks, and those in eval(), learn what they do in plain torch."""

import functools
import itertools

import pytest
import torch

from sparkdl_sync.engine.comm.collective import Alone
from tests.engine.comm import random_models
from tests.support import call_in_workers

by_plain_torch = functools.cache(random_models.by_plain_torch)


def assert_as_plain_torch(seed, way, parameters, squared_norm):
    expected, expected_norm = by_plain_torch(seed)
    moved = expected - random_models.flat(random_models.RandomModel(seed).parameters())
    tolerance = 5e-3 if way == "float16" else 1e-4
    assert (torch.tensor(parameters) - expected).norm() < tolerance * moved.norm(), (seed, way)
    assert squared_norm == (None if way == "powersgd" else pytest.approx(expected_norm, rel=1e-4)), (seed, way)


@pytest.mark.parametrize("way", random_models.WAYS)
def test_on_one_worker(way):
    for seed in range(12):
        assert_as_plain_torch(seed, way, *random_models.by_the_engine(seed, way, Alone()))


@pytest.mark.parametrize(
    ("workers", "backend", "kind"),
    [(2, "torch", "ThreePhase"), (2, "horovod", "HorovodRing"), (3, "torch", "TorchGroup")],
)
def test_on_several_workers(workers, backend, kind):
    cases = list(itertools.product(range(6), random_models.WAYS))
    first, *others = call_in_workers(workers, random_models.in_a_gang, (backend, kind == "ThreePhase", cases))
    assert others == [first] * (workers - 1)
    assert first[0] == kind
    for case, result in zip(cases, first[1], strict=True):
        assert_as_plain_torch(*case, *result)
