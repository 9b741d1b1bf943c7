import functools
import itertools
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkdl_sync.dataset.loading.prefetch import Prefetcher
from tests.support import wait_until


@given(st.lists(st.integers(0, 30), max_size=30), st.integers(1, 4), st.integers(1, 50))
def test_results_keep_their_order_for_any_sizes(sizes, threads, budget):
    prefetcher = Prefetcher(((size, functools.partial(int, i)) for i, size in enumerate(sizes)), threads, budget)
    assert list(prefetcher) == list(range(len(sizes)))
    prefetcher.close()


def test_work_runs_ahead_as_far_as_the_budget_and_no_further():
    ran = []
    prefetcher = Prefetcher(((30, functools.partial(ran.append, i)) for i in itertools.count()), 2, budget=100)
    for expected in (3, 4):
        wait_until(lambda expected=expected: len(ran) >= expected)
        time.sleep(0.1)
        assert len(ran) == expected
        next(prefetcher)
    prefetcher.close()


def test_an_error_in_reading_arrives_in_its_turn():
    def jobs():
        yield 1, lambda: "first"
        raise OSError("disk gone")

    prefetcher = Prefetcher(jobs(), 1, 100)
    assert next(prefetcher) == "first"
    with pytest.raises(OSError, match="disk gone"):
        next(prefetcher)
    prefetcher.close()
