from hypothesis import given
from hypothesis import strategies as st

from sparkdl_sync.schedule.ranks import assign_ranks


@given(st.lists(st.sampled_from("abcd"), min_size=1, max_size=12))
def test_ranks_are_consecutive_on_a_host_and_every_group_is_numbered_from_zero(hosts):
    placed = assign_ranks(hosts)
    assert [rank_info.host for rank_info in placed] == hosts
    assert sorted(rank_info.rank for rank_info in placed) == list(range(len(hosts)))
    for rank_info in placed:
        neighbours = sorted(other.rank for other in placed if other.host == rank_info.host)
        assert neighbours == list(range(neighbours[0], neighbours[0] + rank_info.local_size))
        assert rank_info.local_rank == rank_info.rank - neighbours[0]
        assert list(rank_info.leaders) == sorted(other.rank for other in placed if other.local_rank == 0)
        across = sorted(other.cross_rank for other in placed if other.local_rank == rank_info.local_rank)
        assert across == list(range(rank_info.cross_size))
