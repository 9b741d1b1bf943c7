from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from sparkdl_sync.schedule import shards

MB = 2**20


@given(st.lists(st.integers(0, 40 * MB), min_size=1, max_size=60))
def test_files_and_row_groups_cover_the_rows_in_order(sizes):
    for runs in (shards.files(sizes), shards.row_groups(sizes)):
        assert all(runs)
        assert [row for run in runs for row in run] == list(range(len(sizes)))


@given(st.integers(80, 600))
def test_row_groups_of_photographs_have_8_to_16_mb(count):
    sizes = [110_000] * count
    assert all(8 * MB - 110_000 <= len(run) * 110_000 <= 16 * MB for run in shards.row_groups(sizes))


@given(st.dictionaries(st.sampled_from("abcde"), st.integers(1, 60), min_size=1), st.randoms())
def test_a_tenth_of_each_class_is_held_out_whatever_the_listing_order(counts, random):
    def held(ids):
        return {i for i, out in zip(ids, shards.held_out(ids, [i[0] for i in ids], 0.1, 3), strict=True) if out}

    ids = [f"{label}/{index}" for label, count in counts.items() for index in range(count)]
    chosen = held(ids)
    assert chosen == held(random.sample(ids, len(ids)))
    for label, count in counts.items():
        taken = Counter(i[0] for i in chosen)[label]
        assert taken == 0 if count == 1 else 1 <= taken < count
        assert abs(taken - count / 10) < 1
