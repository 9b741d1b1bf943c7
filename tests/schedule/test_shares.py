import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkdl_sync.schedule.shares import Deal, Dealer, balanced

paces = st.lists(st.floats(0.01, 1), min_size=2, max_size=4)


def counts_of(deal, workers):
    return [len(deal.share(range(len(deal.owners)), rank)) for rank in range(workers)]


@given(paces, st.integers(4, 10))
def test_no_deal_in_which_every_worker_has_a_lane_is_quicker(paces, lanes):
    def seconds(counts):
        return max(np.multiply(counts, paces))

    possible = (each for each in itertools.product(range(1, lanes), repeat=len(paces)) if sum(each) == lanes)
    counts = balanced(counts_of(Deal.even(lanes, len(paces)), len(paces)), paces)
    assert (sum(counts), seconds(counts)) == (lanes, min(map(seconds, possible)))


@given(paces, st.integers(4, 40))
def test_a_new_deal_moves_only_the_lanes_that_it_must(paces, lanes):
    even = Deal.even(lanes, len(paces))
    before = counts_of(even, len(paces))
    wanted = balanced(before, paces)
    deal = even.with_counts(wanted)
    assert counts_of(deal, len(paces)) == wanted
    assert np.not_equal(deal.owners, even.owners).sum() == np.abs(np.subtract(wanted, before)).sum() / 2


def test_a_worker_that_slows_down_and_recovers_is_followed_within_eight_steps():
    dealer = Dealer(16, 16, 2, change_seconds=0.02)
    for given_paces, expected in [([0.02, 0.02], [8, 8]), ([0.02, 0.04], [11, 5]), ([0.02, 0.02], [8, 8])]:
        for _ in range(8):
            dealer.see(given_paces)
        assert counts_of(dealer.deal, 2) == expected


@pytest.mark.parametrize("seed", range(5))
def test_noise_and_single_pauses_among_equal_workers_change_nothing(seed):
    rng = np.random.default_rng(seed)
    dealer = Dealer(16, 16, 4, change_seconds=0.02)
    first = dealer.deal
    for step in range(2000):
        dealer.see(list(rng.normal(0.02, 0.002, 4) + (step % 7 == 0) * np.array([0, 1, 0, 0])))
    assert dealer.deal is first


def test_a_costly_change_waits_until_as_much_has_been_lost():
    dealer = Dealer(4, 4, 2, change_seconds=2)
    first = dealer.deal
    steps = next(step for step in itertools.count(1) if dealer.see([0.01, 0.03]) or dealer.deal is not first)
    assert steps * (0.06 - 0.03) == pytest.approx(2, rel=0.1)
