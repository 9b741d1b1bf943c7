from hypothesis import given
from hypothesis import strategies as st

from sparkdl_sync.schedule.ranks import seats


@given(st.lists(st.sampled_from("abcd"), min_size=1, max_size=12))
def test_ranks_are_consecutive_on_a_host_and_every_group_is_numbered_from_zero(hosts):
    placed = seats(hosts)
    assert [seat.host for seat in placed] == hosts
    assert sorted(seat.rank for seat in placed) == list(range(len(hosts)))
    for seat in placed:
        neighbours = sorted(other.rank for other in placed if other.host == seat.host)
        assert neighbours == list(range(neighbours[0], neighbours[0] + seat.local_size))
        assert seat.local_rank == seat.rank - neighbours[0]
        assert list(seat.leaders) == sorted(other.rank for other in placed if other.local_rank == 0)
        across = sorted(other.cross_rank for other in placed if other.local_rank == seat.local_rank)
        assert across == list(range(seat.cross_size))
