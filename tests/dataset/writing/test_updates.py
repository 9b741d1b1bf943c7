"""Datasets that are brought up to their sources."""

import contextlib
import itertools
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sparkdl_sync as sds
from sparkdl_sync.cli import main
from sparkdl_sync.cluster.spark.executors import Executors
from sparkdl_sync.dataset.manifest import read_manifest
from sparkdl_sync.dataset.writing import staging
from sparkdl_sync.schedule import order, shards
from sparkdl_sync.storage import Location, locate
from tests.images import class_folders
from tests.support import in_this_process, stored_rows, weights_of

pytestmark = pytest.mark.usefixtures("without_spark")


@pytest.fixture(autouse=True)
def _here(monkeypatch):
    monkeypatch.setattr(Executors, "map", staticmethod(in_this_process))
    monkeypatch.setattr("signal.signal", lambda *_: None)


def rows_between(first, end):
    numbers = np.arange(first, end)
    shops = [f"shop{number // 100}" for number in numbers]
    return pd.DataFrame({"n": numbers + 0.5, "shop": shops, "y": np.where(numbers % 3, "no", "yes")})


def ids(data, key="n"):
    return {split: Counter(row[key] for row in stored_rows(data, split)) for split in ("train", "val")}


def snapshot(folder):
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in folder.rglob("*") if file.is_file()}


def update_csv(frame, folder, **options):
    frame.to_csv(folder / "rows.csv", index=False)
    return sds.prepare(folder / "rows.csv", folder / "data", label="y", update=True, **options)


def test_only_new_rows_are_written_and_a_second_update_changes_nothing(tmp_path):
    update_csv(rows_between(0, 300), tmp_path)
    before = snapshot(tmp_path / "data")
    old = ids(tmp_path / "data")
    grown = pd.concat([rows_between(0, 300), rows_between(-200, -100).assign(y="maybe")])
    data = update_csv(grown, tmp_path)
    after = snapshot(tmp_path / "data")
    assert all(after[file] == before[file] for file in before if file.suffix == ".parquet")
    now = ids(tmp_path / "data")
    assert (now["train"] >= old["train"], now["val"] >= old["val"]) == (True, True)
    assert now["train"] + now["val"] == Counter(grown.n)
    assert (data.version, data.classes) == (2, ["no", "yes", "maybe"])
    assert update_csv(grown[::-1], tmp_path).version == 2
    assert snapshot(tmp_path / "data") == after
    run = sds.fit("tabular", data=data, run=tmp_path / "run", epochs=1)
    assert run.vocabulary["shop"] == [None, "shop0", "shop1", "shop2", "shop-2"]
    assert main(["inspect", data.path, "--verify"]) == 0
    assert sds.prepare(tmp_path / "rows.csv", data, label="y", overwrite=True).version == 1


@given(st.lists(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 1)), max_size=30), min_size=1, max_size=3))
@settings(max_examples=12)
def test_a_dataset_always_holds_its_sources_rows_and_none_that_validated_trains(tmp_path_factory, nights):
    folder = tmp_path_factory.mktemp("nights")
    steady = [(number, number % 2) for number in range(100, 300)]
    validated = set()
    for night in [[], *nights]:
        frame = pd.DataFrame(steady + night, columns=["n", "y"])
        update_csv(frame, folder, features=["n"])
        rows = {split: stored_rows(folder / "data", split) for split in ("train", "val")}
        assert Counter((row["n"], row["label"]) for side in rows.values() for row in side) == Counter(steady + night)
        trains, validates = ({row["n"] for row in side} for side in rows.values())
        assert trains.isdisjoint(validated | validates)
        validated = validates
        assert [split.rows for split in read_manifest(locate(folder / "data")).splits.values()] == [
            *map(len, rows.values())
        ]


def test_a_dataframe_of_only_the_new_rows_removes_none(tmp_path):
    for first, version in ((0, 1), (300, 2), (300, 2)):
        assert (
            sds.prepare(rows_between(first, first + 300), tmp_path / "data", label="y", update=True).version == version
        )
    assert sum(ids(tmp_path / "data").values(), Counter()) == Counter(rows_between(0, 600).n)


@pytest.mark.parametrize("split", [{"group": "customer_id"}, {}], ids=["named", "found"])
def test_a_groups_new_rows_join_its_old_ones(split, tmp_path):
    def visits(first, end, customers):
        numbers = np.arange(first, end)
        return pd.DataFrame({"n": numbers, "customer_id": numbers % customers, "y": numbers % customers % 2})

    frames = [visits(0, 400, 40), visits(400, 800, 80)]
    for frame in frames:
        sds.prepare(frame, tmp_path / "data", features=["n"], label="y", update=True, split=split)
    customer_of = dict(pd.concat(frames)[["n", "customer_id"]].to_numpy())
    trains, validates = ({customer_of[n] for n in side} for side in ids(tmp_path / "data").values())
    assert (trains & validates, len(trains | validates), len(validates) >= 4) == (set(), 80, True)


def test_the_cut_in_time_stays_and_the_user_is_told(tmp_path, capsys):
    update_csv(rows_between(0, 300), tmp_path, split={"time": "n"})
    update_csv(rows_between(-50, 400), tmp_path)
    assert ids(tmp_path / "data")["val"] == Counter(rows_between(270, 400).n)
    assert "100 new rows validate" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (rows_between(1000, 1050), {}, "would remove 300 of"),
        (rows_between(0, 400).drop(columns="shop"), {}, "no column 'shop'"),
        (rows_between(0, 400), {"features": ["n"]}, "this call asks for"),
        (rows_between(0, 400), {"split": {"time": "n"}}, "another split"),
        (rows_between(0, 400), {"overwrite": True}, "Keep one"),
    ],
)
def test_an_update_that_cannot_be_meant_changes_nothing(frame, options, message, tmp_path):
    update_csv(rows_between(0, 300), tmp_path)
    before = snapshot(tmp_path / "data")
    with pytest.raises(sds.UsageError, match=message):
        update_csv(frame, tmp_path, **options)
    assert snapshot(tmp_path / "data") == before


def test_a_fraction_in_a_label_of_whole_numbers_is_not_rounded(tmp_path):
    frame = pd.DataFrame({"n": range(100), "y": range(100)})
    update_csv(frame, tmp_path, features=["n"])
    with pytest.raises(sds.UsageError, match="had only whole numbers"):
        update_csv(pd.concat([frame, pd.DataFrame({"n": [7], "y": [0.5]})]), tmp_path)


def test_a_run_and_a_loader_keep_the_version_that_they_began_with(tmp_path):
    data = update_csv(rows_between(0, 300), tmp_path)
    call = {"data": data, "exact": True, "epochs": 3, "batch_size": 64}
    undisturbed = sds.fit("tabular", run=tmp_path / "alone", **call)
    sds.fit("tabular", run=tmp_path / "run", max_steps=3, **call)
    loader = sds.Loader(data, 64)
    labels = [batch["label"].tolist() for batch in sds.Loader(data, 64)]
    update_csv(rows_between(20, 500), tmp_path)
    assert weights_of(sds.fit("tabular", run=tmp_path / "run", **call)) == weights_of(undisturbed)
    resumed = sds.Loader(data, 64)
    resumed.load_state_dict(loader.state_dict())
    assert [[batch["label"].tolist() for batch in each] for each in (loader, resumed)] == [labels, labels]
    assert sds.fit("tabular", run=tmp_path / "new", **call).vocabulary["shop"][-1] == "shop4"


class Killed(BaseException):
    pass


def test_a_kill_at_any_write_leaves_a_whole_version_and_the_next_update_finishes(tmp_path, monkeypatch):
    (tmp_path / "first").mkdir()
    update_csv(rows_between(0, 300), tmp_path / "first")
    wanted = [sorted(rows_between(*ends).y) for ends in ((0, 300), (30, 400))]
    for survived in itertools.count():
        folder = Path(shutil.copytree(tmp_path / "first", tmp_path / str(survived)))
        calls = itertools.count()

        def dying(function, calls=calls, survived=survived):
            def call(place, *arguments, **options):
                is_in_dataset = ".partial" not in place.path or function.__name__ == "rename"
                if is_in_dataset and next(calls) >= survived:
                    raise Killed
                return function(place, *arguments, **options)

            return call

        with monkeypatch.context() as patch, contextlib.suppress(Killed):
            for name in ("write", "rename", "remove"):
                patch.setattr(Location, name, dying(getattr(Location, name)))
            update_csv(rows_between(30, 400), folder)
        loaders = [sds.Loader(folder / "data", 500, split=split) for split in ("train", "val")]
        assert sorted(each.classes[label] for each in loaders for batch in each for label in batch["label"]) in wanted
        assert update_csv(rows_between(30, 400), folder).version == 2
        assert sum(ids(folder / "data").values(), Counter()) == Counter(rows_between(30, 400).n)
        staging.require_free(locate(folder / "data"), overwrite=True)
        if next(calls) <= survived:
            break
    assert survived > 10


def test_a_second_updater_is_turned_away(tmp_path):
    update_csv(rows_between(0, 300), tmp_path)
    with staging.held_stage(locate(tmp_path / "data")), pytest.raises(sds.RunBusyError):
        update_csv(rows_between(0, 400), tmp_path)


@pytest.mark.parametrize("is_whole", [True, False], ids=["in memory", "streamed"])
def test_new_rows_are_spread_over_an_epoch(is_whole, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "ROW_GROUP_BYTES", 2000)
    monkeypatch.setattr(order, "SHUFFLE_WHOLE_BYTES", 2**28 * is_whole)
    for first, end in ((0, 30_000), (30_000, 30_600)):
        sds.prepare(pd.DataFrame({"n": range(first, end)}), tmp_path / "data", features={"n": "n"}, update=True)
    shares = np.array([(batch["n"] >= 30_000).double().mean() for batch in sds.Loader(tmp_path / "data", 256)])
    assert shares.max() < 0.15
    assert all(0.5 * 0.02 < quarter.mean() < 1.6 * 0.02 for quarter in np.array_split(shares, 4))


@pytest.mark.parametrize("has_index", [True, False], ids=["indexed", "of the release before"])
def test_images_that_are_new_changed_moved_or_removed_are_followed(has_index, tmp_path, monkeypatch):
    source = class_folders(tmp_path / "source", {"bee": 40, "cat": 40})
    data = tmp_path / "data"
    monkeypatch.setattr(shards, "FILE_ROWS", 10)
    sds.prepare(source, data)
    if not has_index:
        shutil.rmtree(data / "_versions")
    old = ids(data, "id")
    (removed, changed, *_), (moved, *_) = (sorted(side) for side in old.values())
    others = sorted(class_folders(tmp_path / "more", {"x": 100}).rglob("*.*"))[80:]
    (source / removed).unlink()
    (source / changed).write_bytes(others[0].read_bytes())
    (source / "ant").mkdir()
    (source / moved).rename(source / "ant" / "moved.png")
    for file in others[1:]:
        shutil.copy(file, source / "ant")
    updated = sds.prepare(source, data, update=True)
    assert (updated.classes, updated.version) == (["bee", "cat", "ant"], 2)
    rows = {row["id"]: (split, row) for split in ("train", "val") for row in stored_rows(data, split)}
    files = {str(file.relative_to(source)): file for file in source.rglob("*.*")}
    assert {name: (row["image"], updated.classes[row["label"]]) for name, (_, row) in rows.items()} == {
        name: (file.read_bytes(), file.parent.name) for name, file in files.items()
    }
    assert all(rows[name][0] == split for split in old for name in old[split] if name in rows)
    assert rows["ant/moved.png"][0] == "val"
    by_class = read_manifest(locate(data)).splits
    assert [sum(pair) for pair in zip(*(split.class_rows for split in by_class.values()), strict=True)] == [
        len(list((source / name).iterdir())) for name in updated.classes
    ]
    assert by_class["val"].class_rows[2] == 2
    before = snapshot(data)
    monkeypatch.setattr(
        Location, "open", lambda place, real=Location.open: ("source" not in place.path) and real(place)
    )
    assert sds.prepare(source, data, update=True).version == 2
    assert snapshot(data) == before


def test_an_image_that_validated_never_trains_even_if_the_source_moves_it(tmp_path):
    source = class_folders(tmp_path / "source", {"train/bee": 9, "train/cat": 9, "val/bee": 3, "val/cat": 3})
    sds.prepare(source, tmp_path / "data", update=True)
    away = next((source / "val/bee").iterdir()).rename(tmp_path / "away.png")
    shutil.copy(next((source / "train/cat").iterdir()), source / "val/cat/copy.png")
    assert sds.prepare(source, tmp_path / "data", update=True).splits == {"train": 18, "val": 5}
    away.rename(source / "train/bee/back.png")
    assert sds.prepare(source, tmp_path / "data", update=True).splits == {"train": 18, "val": 6}


def test_an_empty_dataframe_is_nothing_new_and_a_stray_file_is_named(tmp_path):
    frame = pd.DataFrame({"x": np.linspace(0, 1, 100), "month": [10.2022, 9.2023] * 50})
    data = sds.prepare(frame, tmp_path / "data", features="x")
    assert sds.prepare(frame[:0], data, update=True) == data
    (tmp_path / "parts").mkdir()
    frame.to_csv(tmp_path / "parts/a.csv")
    (tmp_path / "parts/README.md").write_text("Sales")
    with pytest.raises(sds.UsageError, match=r"has README\.md among its parts"):
        sds.prepare(tmp_path / "parts", data, update=True)
    with pytest.raises(sds.UsageError, match="out of order as numbers"):
        sds.prepare(frame, tmp_path / "other", features="x", split={"time": "month"})


def test_clean_keeps_the_version_that_a_loader_may_resume_on(tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    data = update_csv(rows_between(0, 300), tmp_path)
    loader = sds.Loader(data, 64)
    state = loader.state_dict()
    labels = [batch["label"].tolist() for batch in loader]
    update_csv(rows_between(20, 500), tmp_path)
    assert main(["clean", data.path, "--keep", "1"]) == 0
    resumed = sds.Loader(data, 64)
    resumed.load_state_dict(state)
    assert [batch["label"].tolist() for batch in resumed] == labels
