"""Our own split has neither a row's copies nor a customer's rows on both sides."""

import shutil

import numpy as np
import pandas as pd
import pytest

import sparkdl_sync as sds
from sparkdl_sync.dataset.writing import staged_rows
from sparkdl_sync.driver import given_tables
from sparkdl_sync.sources import partitions
from tests import layouts
from tests.images import encoded, pixels
from tests.layouts import parquet, saved
from tests.support import manifest_of, stored_rows, write_dataset
from tests.tables import write_frame


def sides(dataset, column):
    return [[row[column] for row in stored_rows(dataset, split)] for split in ("train", "val")]


def split_table(folder, table, recipe="tabular", **given):
    return write_frame(folder, table, recipe, label="y", val_data=None, **given)


def customers(count, rows=8, seed=0):
    """Each customer has one label. `x` is the number of the row, and a half."""
    rng = np.random.default_rng(seed)
    owner = rng.permutation(np.repeat(np.arange(count), rows))
    label = rng.permutation(np.arange(count) % 2)[owner]
    return pd.DataFrame({"owner": owner, "x": np.arange(len(owner)) + 0.5, "y": label})


def owners_by_side(dataset, table, column="owner"):
    return [set(table[column].iloc[np.array(xs, int)].dropna()) for xs in sides(dataset, "x")]


@pytest.mark.parametrize("differing", [None, "note", "w", "y"])
@pytest.mark.parametrize("repeated", [60, 600])
def test_rows_that_were_repeated_nine_times_stay_on_one_side(differing, repeated, tmp_path, monkeypatch):
    monkeypatch.setattr(partitions, "_ROWS_IN_A_BATCH", 500)
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": np.arange(600) + 0.5, "kind": rng.choice(["a", "b"], 600), "note": 0, "w": 1})
    table["y"] = (table.index < 60).astype(int)
    table = pd.concat([table, *[table[:repeated]] * 8])
    if differing:
        table[differing] = rng.integers(1, 3, len(table))
    train, val = sides(split_table(tmp_path, table, features=["x", "kind"], weight="w"), "x")
    assert not set(train) & set(val)
    assert sorted(train + val) == sorted(table.x)
    assert len(set(val)) == pytest.approx(60, abs=25)


@pytest.mark.parametrize("seed", range(10))
def test_a_row_that_is_half_of_the_table_trains_and_fills_no_batch(seed, tmp_path):
    table = pd.DataFrame({"x": [0.0] * 500 + list(np.arange(500) + 0.5), "y": np.arange(1000) // 500})
    train, val = sides(split_table(tmp_path, table, settings={"seed": seed}), "x")
    assert (train.count(0), val.count(0)) == (500, 0)
    assert 25 < train[:100].count(0) < 75


def test_each_of_a_few_patterns_trains_and_validates(tmp_path):
    table = pd.DataFrame({"x": np.arange(800) % 8 + 0.5, "y": np.arange(800) % 2})
    train, val = sides(split_table(tmp_path, table), "x")
    assert sorted(val) == sorted([*table.x[:8]] * 10)
    assert len(train) == 720


@pytest.mark.parametrize("count", [30, 400, 3000])
@pytest.mark.parametrize("role", ["tabular", "category", "packed", "no feature"])
def test_the_rows_of_a_customer_stay_on_one_side(role, count, tmp_path, capsys):
    table = customers(count, 4).rename(columns={"owner": "customer"})
    features = {"category": {"who": sds.Category("customer"), "x": "x"}, "packed": ["x", "customer"]}
    recipe = "tabular" if role == "tabular" else "custom"
    given = {} if role == "tabular" else {"features": features.get(role, {"x": "x"})}
    dataset = split_table(tmp_path, table, recipe, **given)
    stored = manifest_of(dataset)["schema"]["features"][0]["stored"] if role == "packed" else "x"
    numbers = [np.array(side) for side in sides(dataset, stored)]
    train, val = (set(table.customer.iloc[side.reshape(len(side), -1)[:, 0].astype(int)]) for side in numbers)
    assert not train & val
    assert len(val) == pytest.approx(count / 10, rel=0.2, abs=1)
    assert manifest_of(dataset)["group"] == "customer"
    assert "Rows with the same customer have the same label" in capsys.readouterr().err


def test_an_id_is_found_by_its_rows_in_any_order_and_spelling_and_despite_a_few_mistakes(tmp_path, monkeypatch):
    table = customers(1500, 4)
    table.loc[:20, "y"] ^= 1
    table.loc[100:200, "owner"] = np.nan
    dataset = split_table(tmp_path / "frame", table, features=["x"])
    train, val = owners_by_side(dataset, table)
    assert not train & val
    monkeypatch.setattr(partitions, "_ROWS_IN_A_BATCH", 700)
    table[::-1].to_csv(tmp_path / "table.csv", index=False)
    assert sides(split_table(tmp_path / "csv", tmp_path / "table.csv", features=["x"]), "x") == sides(dataset, "x")


def test_the_limit_of_held_out_rows_parts_no_customer(tmp_path, monkeypatch):
    monkeypatch.setattr(staged_rows, "MOST_HELD_OUT", 80)
    table = customers(400)
    train, val = owners_by_side(split_table(tmp_path, table), table)
    assert (len(train), len(val)) == (390, 10)


def test_a_customer_who_is_there_twice_under_two_ids_stays_on_one_side(tmp_path):
    table = customers(200)
    twice = pd.concat([table, table.assign(owner=table.owner + 200)])
    train, val = sides(split_table(tmp_path, twice, features=["x"]), "x")
    assert not set(train) & set(val)


def recurring(name):
    """Give a table with a column that is no id, though the label may seem to go with it."""
    rng = np.random.default_rng(0)
    values = rng.integers(300, size=4000)
    noise = rng.normal(size=4000)
    columns = {
        "codes with a level each": {"item": [f"{v}A" for v in values], "y": values + noise},
        "codes with a price each": {"item": [f"{v}A" for v in values], "price": values / 7, "y": values + noise},
        "codes with a class each": {"item": [f"{v}A" for v in values], "y": values % 3},
        "codes beside a number": {"item": [f"{v}A" for v in values], "x": noise, "y": values % 3},
        "a few shops": {"item": [f"{v % 40}A" for v in values], "x": noise, "y": values % 2},
        "ratings": {"item": values, "user_id": rng.integers(200, size=4000), "y": rng.integers(1, 6, 4000)},
        "a rare label": {"item": values, "x": noise, "y": rng.random(4000) < 0.005},
    }[name]
    title = {"codes beside a number": "item_code", "a rare label": "item_id", "ratings": "item_id"}.get(name, "item")
    return pd.DataFrame(columns).rename(columns={"item": title}), title


@pytest.mark.parametrize(
    "name",
    [
        "codes with a level each",
        "codes with a price each",
        "codes with a class each",
        "codes beside a number",
        "a few shops",
        "ratings",
        "a rare label",
    ],
)
def test_a_category_that_comes_again_in_new_data_trains_in_all_its_values(name, tmp_path):
    table, column = recurring(name)
    dataset = split_table(tmp_path, table)
    train, val = sides(dataset, column)
    assert set(val) <= set(train)
    assert "group" not in manifest_of(dataset)


def test_the_name_of_a_class_beside_its_number_is_no_id(tmp_path):
    table = customers(100).assign(y=lambda table: table.owner.map("class {}".format))
    assert "group" not in manifest_of(
        split_table(tmp_path, table.rename(columns={"owner": "class_id"}), features=["x"])
    )


def test_val_data_is_used_as_it_is(tmp_path):
    table = customers(100)
    assert list(map(len, sides(write_frame(tmp_path, table, "tabular", label="y"), "x"))) == [800, 800]


PHOTOS = [encoded(pixels(number, 4, 4)) for number in range(120)]


def test_copies_of_an_image_stay_on_one_side_under_any_name_and_label(tmp_path):
    files = {
        f"{'ab'[(number + copy // 2) % 2]}/{copy}/{number}.png": photo
        for number, photo in enumerate(PHOTOS)
        for copy in range(2 + number % 2)
    }
    train, val = sides(write_dataset(saved(tmp_path / "source", files), tmp_path / "data"), "image")
    assert not set(train) & set(val)
    assert (len(set(val)), len(train + val)) == (12, 300)


def test_the_split_of_images_does_not_follow_an_archives_top_folder_or_their_names(tmp_path):
    held_out = []
    for day in (1, 2):
        files = {f"day{day}/{'ab'[number % 2]}/{number * day}.png": photo for number, photo in enumerate(PHOTOS)}
        source = saved(tmp_path / f"source{day}", {"all.tar": layouts.tar(files)})
        held_out.append(set(sides(write_dataset(source, tmp_path / f"data{day}"), "image")[1]))
    assert held_out[0] == held_out[1]


@pytest.mark.parametrize("kind", ["parquet", "list", "table"])
def test_the_images_of_a_patient_stay_on_one_side(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(given_tables, "with_paths_scattered", lambda table, **_: table)
    patients = [number // 4 for number in range(120)]
    table = pd.DataFrame({"patient": patients, "label": [patient % 2 for patient in patients]})
    if kind == "parquet":
        source = saved(tmp_path / "source", {"all.parquet": parquet(table.to_dict("list") | {"image": PHOTOS})})
    else:
        source = saved(tmp_path / "source", {f"{number}.png": photo for number, photo in enumerate(PHOTOS)})
        table.assign(path=[f"{number}.png" for number in range(120)]).to_csv(source / "all.csv", index=False)
    if kind == "table":
        dataset = write_frame(
            tmp_path / "data", source / "all.csv", features={"image": sds.Image("path")}, val_data=None
        )
    else:
        dataset = write_dataset(source, tmp_path / "data")
    train, val = ({PHOTOS.index(photo) // 4 for photo in side} for side in sides(dataset, "image"))
    assert (len(train), len(val), manifest_of(dataset)["group"]) == (26, 4, "patient")


def test_a_table_of_paths_keeps_copies_together_and_is_other_data_when_a_file_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(given_tables, "with_paths_scattered", lambda table, **_: table)
    source = saved(tmp_path / "source", {f"{number}.png": PHOTOS[number % 60] for number in range(300)})
    table = pd.DataFrame({"path": [str(source / f"{number}.png") for number in range(300)], "y": np.arange(300) / 7})
    given = {"recipe": "custom", "features": {"image": sds.Image("path")}}
    dataset = split_table(tmp_path / "data", table, **given)
    train, val = sides(dataset, "image")
    assert not set(train) & set(val)
    shutil.copy(source / "1.png", source / "0.png")
    assert (
        manifest_of(split_table(tmp_path / "data", table, **given))["fingerprint"]
        != manifest_of(dataset)["fingerprint"]
    )


def test_many_copies_of_training_images_are_left_out_of_a_given_validation_split(tmp_path):
    files = {f"train/{'ab'[number % 2]}/{number}.png": PHOTOS[number] for number in range(60)}
    files |= {f"val/{'ab'[number % 2]}/{number}.png": PHOTOS[number] for number in range(30, 60)}
    files |= {f"val/a/{number}.png": PHOTOS[number] for number in range(60, 70)}
    dataset = write_dataset(saved(tmp_path / "source", files), tmp_path / "data")
    assert list(map(set, sides(dataset, "image"))) == [set(PHOTOS[:60]), set(PHOTOS[60:70])]
    assert len((dataset / "_duplicates.jsonl").read_text().splitlines()) == 30


def test_a_label_with_one_class_is_refused(tmp_path):
    with pytest.raises(sds.UsageError, match="The label y is stayed in every row"):
        split_table(tmp_path, customers(20).assign(y="stayed"))


@pytest.mark.parametrize("usual", [0, np.nan])
def test_an_amount_that_few_rows_have_is_no_id_although_it_decides_their_label(usual, tmp_path, capsys):
    rng = np.random.default_rng(0)
    gain = rng.integers(1, 120, 6000) * (rng.random(6000) < 0.1)
    label = np.where(gain, gain % 2, rng.integers(2, size=6000))
    table = pd.DataFrame({"x": np.arange(6000) + 0.5, "gain": np.where(gain, gain, usual), "y": label})
    _, val = sides(split_table(tmp_path, table), "x")
    assert len(val) == pytest.approx(600, rel=0.15)
    assert "gain have the same label" not in capsys.readouterr().err


def test_a_stand_in_for_half_of_the_customers_never_validates(tmp_path):
    table = customers(3000, rows=4).rename(columns={"owner": "customer_id"})
    table.loc[table.customer_id < 1500, ["customer_id", "y"]] = [-1, 0]
    for seed in range(25):
        _, val = owners_by_side(split_table(tmp_path / str(seed), table, settings={"seed": seed}), table, "customer_id")
        assert -1 not in val
