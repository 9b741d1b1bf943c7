import functools
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.schedule.footprint import Footprint, Memory
from sparkdl_sync.schedule.forecast import Model, Network, Speeds


@functools.cache
def model(load=0.0):
    config = resolve("imagenet-1h", {"epochs": 1, "batch_size": 1024})
    return Model(
        config,
        10_240,
        0,
        Speeds(0.1, load, 0.03, [(0, 10**7)]),
        Network(1e9, 0, 1, 1e18),
        Footprint(config, (10**7,)),
        Memory(1024, is_gpu=True),
    )


def test_a_step_takes_its_turns_and_a_rings_time():
    # 32 micro-batches on 5 workers take 7 turns. A frame of 1,538 bytes carries 1,448.
    assert model().forecast(5).step_seconds == pytest.approx(0.7 + 2 * 4 / 5 * 8e7 / 1e9 * 1538 / 1448)
    assert (model(load=0.3).forecast(1).bottleneck, model(load=0.3).forecast(1).seconds) == (
        "loading",
        pytest.approx(96),
    )


@settings(max_examples=30)
@given(st.floats(1e7, 1e11), st.floats(1, 40), st.floats(0.005, 0.1))
def test_a_recommendation_keeps_its_limits_and_nothing_cheaper_does(bits, deadline, hours):
    run = replace(model(), network=Network(bits, 0, 1, 1e18))
    chosen = run.recommend(deadline, hours)
    all_sizes = map(run.forecast, range(1, 33))
    fitting = [f.worker_hours for f in all_sizes if f.seconds <= deadline and f.worker_hours <= hours]
    assert (chosen and chosen.worker_hours) == min(fitting, default=None)
