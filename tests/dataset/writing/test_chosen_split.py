"""Splits by time and by group."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sparkdl_sync as sds
from sparkdl_sync.dataset.manifest import read_manifest
from sparkdl_sync.storage import locate
from tests.support import stored_rows

pytestmark = pytest.mark.usefixtures("without_spark")


def sides(frame, folder, **split):
    sds.prepare(frame.assign(row=range(len(frame))), folder / "data", features={"row": "row"}, split=split)
    return [frame.iloc[sorted(row["row"] for row in stored_rows(folder / "data", name))] for name in ("train", "val")]


@given(st.lists(st.integers(1990, 2020), min_size=2, max_size=200).filter(lambda years: len(set(years)) > 1))
@settings(max_examples=20)
def test_the_cut_in_time_is_the_one_nearest_to_the_fraction(tmp_path_factory, years):
    train, val = sides(pd.DataFrame({"year": years}), tmp_path_factory.mktemp("years"), time="year", fraction=0.2)
    assert train.year.max() < val.year.min()
    assert len(train) + len(val) == len(years)
    best = min(abs(np.mean(np.array(years) >= cut) - 0.2) for cut in sorted(set(years))[1:])
    assert abs(len(val) / len(years) - 0.2) == pytest.approx(best)


@pytest.mark.parametrize("spelt", [lambda days: days, lambda days: days.date, lambda days: days.strftime("%d/%m/%Y")])
def test_dates_are_ordered_as_dates_however_they_are_written(spelt, tmp_path):
    days = pd.date_range("2023-11-01", periods=100).repeat(3)
    train, val = sides(pd.DataFrame({"Day": spelt(days)}), tmp_path, time="day")
    assert (len(train), list(val.index)) == (270, list(range(270, 300)))


@pytest.mark.parametrize("groups", [2, 30, 3000])
def test_a_group_lies_on_one_side_in_any_spelling(groups, tmp_path):
    names = [f"Shop{number % groups}" for number in range(6000)]
    frame = pd.DataFrame({"shop": names[:3000] + [name.lower() for name in names[3000:]]})
    train, val = sides(frame, tmp_path, group="shop", fraction=0.2)
    assert set(train.shop.str.lower()).isdisjoint(val.shop.str.lower())
    assert len(val) / 6000 == pytest.approx(0.5 if groups == 2 else 0.2, abs=0.03)


def test_statistics_and_vocabularies_come_from_the_training_side_alone(tmp_path):
    frame = pd.DataFrame({"week": np.arange(400) // 40, "size": np.arange(400) * 0.5, "price": np.arange(400) * 1.5})
    frame["shop"] = np.where(frame.week < 8, "old", "new")
    run = sds.fit(
        "tabular", data=frame, label="price", run=tmp_path / "run", split={"time": "week", "fraction": 0.2}, epochs=1
    )
    schema = read_manifest(locate(next((tmp_path / "run/.data").iterdir()))).schema
    assert (run.vocabulary["shop"], run.metrics["val_count"]) == ([None, "old"], 80)
    assert schema.label.means == pytest.approx([frame.price[:320].mean()])
    assert max(next(each for each in schema.features if each.source == "size").quantiles[0]) <= 159.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": {"time": "gaps"}}, "gaps is null in some rows"),
        ({"split": {"time": "words"}}, "needs dates"),
        ({"split": {"time": "same"}}, "two different times"),
        ({"split": {"group": "same"}}, "two groups"),
        ({"split": {"time": "wek"}}, "Did you mean week"),
        ({"split": {"time": "week", "group": "words"}}, "keep one"),
        ({"split": {"fraction": 0.3}}, "goes with split.time"),
        ({"split": {"time": "week"}, "val_data": pd.DataFrame({"week": [1]})}, "Keep one"),
        ({"val_fraction": 0.3}, "Use split"),
        ({"epochs": 3}, "a setting of training"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused_and_nothing_is_left(options, message, tmp_path):
    frame = pd.DataFrame({"week": range(40), "gaps": [None, *range(39)], "words": ["a", "b"] * 20, "same": 1})
    with pytest.raises(sds.UsageError, match=message):
        sds.prepare(frame, tmp_path / "data", features=["week"], **options)
    assert list(tmp_path.iterdir()) == []
