"""How single cells are read. The expected values are Python's own."""

import datetime
import zoneinfo
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkdl_sync.columns.number_text import NumberSpelling, read_numbers, whole_numbers
from sparkdl_sync.columns.profile import profile_of
from sparkdl_sync.columns.ranks import BINS, Ranks, quantiles_of
from sparkdl_sync.columns.time_text import TimeSpelling, read_seconds

AMOUNTS = st.lists(st.decimals(-(10**9), 10**9, places=2), min_size=1, max_size=8)
MOMENTS = st.datetimes(datetime.datetime(1970, 1, 1), datetime.datetime(2068, 1, 1))
STYLES = {
    "plain": "{}".format,
    "grouped": "{:,}".format,
    "German": lambda x: f"{x:,}".translate(str.maketrans(",.", ".,")),
    "French": lambda x: f"{x:,} €".translate(str.maketrans(",.", "\u202f,")),
    "Swiss": lambda x: f"{x:,}".replace(",", "'"),
    "accounts": lambda x: f"${x:,}" if x >= 0 else f"(${-x:,})",
    "percent": lambda x: f"{x * 100}%",
}


def numbers_in(texts):
    cells = pa.array(texts)
    return read_numbers(cells, profile_of(cells)[0].number_spelling())


@given(AMOUNTS, st.sampled_from(list(STYLES)))
def test_amounts_are_read_back_in_any_style(amounts, style):
    numbers, problems = numbers_in(list(map(STYLES[style], amounts)))
    assert (numbers.tolist(), problems) == (list(map(float, amounts)), {})


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["1,000", "12"], [1000, 12]),
        (["1,135", "8,5"], [1.135, 8.5]),
        (["1.135", "8,5"], [1135, 8.5]),
        (["1.135", "2.000"], [1.135, 2]),
        (["1,00,000", "\u22125", "5-", "+.5", "1e3", " 7 "], [100_000, -5, -5, 0.5, 1000, 7]),
    ],
)
def test_the_whole_column_settles_the_decimal_mark(texts, expected):
    assert numbers_in(texts)[0].tolist() == expected


@pytest.mark.parametrize(
    ("text", "reason"),
    [("1,135", "may be 1135 or 1.135"), ("5%", "percentage"), ("1.2.3", "not a number"), ("(5", "not a number")],
)
def test_what_training_does_not_settle_is_unreadable(text, reason):
    numbers, problems = read_numbers(pa.array(["1.5", text, "N/A", None]), NumberSpelling())
    assert list(problems) == [1]
    assert reason in problems[1]
    assert np.isnan(numbers).tolist() == [False, True, True, True]


@given(st.lists(st.integers(-(2**63) + 1, 2**63 - 1) | st.none(), max_size=6))
def test_whole_numbers_keep_every_digit(values):
    texts = pa.array([None if value is None else f"{value}.0" for value in values], pa.string())
    decimals = pa.array([None if value is None else Decimal(value) for value in values], pa.decimal128(38, 0))
    for cells in (pa.array(values, pa.int64()), texts, decimals):
        assert whole_numbers(cells, read_numbers(cells, NumberSpelling())[0]).to_pylist() == values


@given(
    MOMENTS,
    st.sampled_from(
        [
            ("%Y-%m-%d %H:%M", None),
            ("%Y-%m-%dT%H:%M:%S.%fZ", None),
            ("%Y/%m/%d %H:%M:%S GMT", None),
            ("%a, %d %b %Y %H:%M:%S +0000", None),
            ("%B %d, %Y", None),
            ("%d-%b-%y", None),
            ("%d.%m.%Y", None),
            ("%d/%m/%y %H:%M", "day"),
            ("%m/%d/%Y %I:%M:%S %p", "month"),
        ]
    ),
)
def test_a_time_is_read_as_strptime_reads_it(moment, form):
    pattern, first = form
    text = moment.strftime(pattern)
    expected = datetime.datetime.strptime(text, pattern).replace(tzinfo=datetime.UTC).timestamp()
    seconds, problems = read_seconds(pa.array([text]), TimeSpelling(first=first))
    assert (seconds.tolist(), problems) == ([expected], {})


def test_zones_and_the_ends_of_the_calendar():
    paris = datetime.datetime(2024, 7, 28, 10, 30, tzinfo=zoneinfo.ZoneInfo("Europe/Paris")).timestamp()
    texts = ["2024-07-28 10:30 Europe/Paris", "2024-07-28 03:00-05:30", "7/28/24 8:30", "9999-12-31", "0001-01-01"]
    assert read_seconds(pa.array(texts), TimeSpelling())[0].tolist() == [*[paris] * 3, 253402214400, -62135596800]


@pytest.mark.parametrize(
    ("text", "first", "reason"),
    [
        ("06/09/2024", None, "the day or the month first"),
        ("7/28/24", "day", "does not have the day first"),
        ("2024-02-30", None, "not a date"),
        ("1.2.10", None, "not a date"),
        ("2024-10-27 02:30 Europe/Paris", None, "not a date"),
        ("2024-01-01 10:00 ../../etc/passwd", None, "not a date"),
    ],
)
def test_a_doubtful_date_is_unreadable_and_spoils_no_other(text, first, reason):
    seconds, problems = read_seconds(pa.array([text, "1970-01-02"]), TimeSpelling(first=first))
    assert reason in problems[0]
    assert seconds[1] == 86_400


def ranks_of(sample, values):
    return Ranks([quantiles_of(np.array(sample, float))]).of(np.array(values, float)[:, None])[:, 0]


def test_neither_a_common_value_nor_an_outlier_flattens_the_rest():
    assert np.diff(ranks_of([0] * 3940 + [1] * 40 + [2] * 17 + [99_999] * 3, [0, 1, 2])).min() > 0.25
    amounts = np.random.default_rng(0).uniform(1, 2, 1000)
    quartiles = ranks_of([0] * 9000 + [*amounts, *[10**9] * 5], [1.25, 1.75, np.sort(amounts)[-10], amounts.max()])
    assert quartiles[1] - quartiles[0] > 0.4
    assert quartiles[3] - quartiles[2] > 0.2 / BINS
