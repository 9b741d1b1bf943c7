"""A run that made its own copy of a source, and is given the source again."""

import contextlib
import hashlib
import os
import shutil
from dataclasses import replace

import pytest

from sparkdl_sync.cluster.spark.executors import Executors
from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.dataset.manifest import read_manifest
from sparkdl_sync.dataset.writing import preparation
from sparkdl_sync.driver import own_copies
from sparkdl_sync.driver.given_data import GivenData, resolve_data
from sparkdl_sync.errors import UsageError
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import locate
from tests.images import class_folders, encoded, pixels
from tests.support import in_this_process, manifest_of, write_dataset


@pytest.fixture(autouse=True)
def _without_spark(monkeypatch):
    monkeypatch.setattr(Executors, "map", staticmethod(in_this_process))
    monkeypatch.setattr(Executors, "keep_running", lambda _: None)


@pytest.fixture
def photos(tmp_path):
    return class_folders(tmp_path / "photos", {"ant": 5, "bee": 5})


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def dataset_for(data, run):
    """Give the dataset that `train finetune` would train on."""
    with contextlib.ExitStack() as stack:
        folder = RunFolder(locate(run))
        _, dataset = resolve_data(resolve("finetune", {}), GivenData(data), folder, stack, None, 1)
    return run / ".data" / dataset.name


def mark_finished(run, dataset):
    """Write what a finished run records of its data, in the first release's format."""
    root = locate(run)
    fingerprint = manifest_of(dataset)["fingerprint"]
    (root / "run.json").write_json({"format_version": 1, "dataset": str(dataset), "fingerprint": fingerprint})
    (root / "config.yaml").write(resolve("finetune", {}).model_dump_json().encode())
    status = {"format_version": 1, "state": "succeeded", "step": 1, "total_steps": 1, "attempts": 1}
    (root / "status.json").write_json(status)
    return dataset


def add_a_class(photos):
    class_folders(photos, {"cat": 5}, seed=1)


def remove_a_class(photos):
    shutil.rmtree(photos / "bee")


def add_an_image(photos):
    (photos / "ant/new.png").write_bytes(encoded(pixels(99)))


def relabel_an_image(photos):
    (photos / "ant/000.png").rename(photos / "bee/moved.png")


def repaint_an_image(photos):
    (photos / "ant/000.png").write_bytes(encoded(pixels(99)))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (add_a_class, "it has new classes (cat)"),
        (remove_a_class, "it has lost classes (bee)"),
        (add_an_image, "it has 11 images, and had 10"),
        (relabel_an_image, "some of its images, names or labels differ"),
        (repaint_an_image, "some of its images, names or labels differ"),
    ],
)
def test_a_changed_source_is_named_with_both_ways_to_go_on(change, reason, photos, run):
    copy = mark_finished(run, dataset_for(photos, run))
    before = manifest_of(copy)
    change(photos)
    with pytest.raises(UsageError) as raised:
        dataset_for(photos, run)
    what, anew, go_on = str(raised.value).splitlines()
    assert what == f"{photos} has changed since {run} was started: {reason}."
    assert "give a new run folder" in anew
    assert go_on.endswith(f"give its own copy as the data: {copy}")
    assert manifest_of(dataset_for(copy, run)) == before


def test_a_changed_label_in_a_list_is_seen(photos, run):
    lines = [f"{file},{file.parent.name}\n" for file in sorted(photos.rglob("*.png"))]
    labels = photos.parent / "lists/labels.csv"
    labels.parent.mkdir()
    labels.write_text("".join(["image,label\n", *lines]))
    mark_finished(run, dataset_for(labels, run))
    labels.write_text(labels.read_text().replace(",ant\n", ",bee\n", 1))
    with pytest.raises(UsageError, match="has changed since"):
        dataset_for(labels, run)


def test_a_source_with_new_times_is_compared_once_and_is_no_change(photos, run, monkeypatch):
    copy = mark_finished(run, dataset_for(photos, run))
    passes = []
    write = preparation.write_dataset
    monkeypatch.setattr(preparation, "write_dataset", lambda *arguments: passes.append(1) or write(*arguments))
    assert (dataset_for(photos, run), len(passes)) == (copy, 0)
    os.utime(photos / "ant/000.png", (1, 1))
    assert (dataset_for(photos, run), len(passes)) == (copy, 1)
    assert (dataset_for(photos, run), len(passes)) == (copy, 1)
    assert sorted(os.listdir(run / ".data")) == [copy.name, f"{copy.name}.source.json"]


def test_a_run_that_has_not_trained_takes_the_source_as_it_is_now(photos, run):
    dataset_for(photos, run)
    add_a_class(photos)
    assert manifest_of(dataset_for(photos, run))["classes"] == ["ant", "bee", "cat"]


def test_a_run_goes_on_with_its_copy_when_the_source_is_gone(photos, run, capsys):
    copy = mark_finished(run, dataset_for(photos, run))
    shutil.rmtree(photos)
    assert dataset_for(photos, run) == copy
    assert f"{photos} is gone" in capsys.readouterr().err


def test_the_first_releases_copy_is_found_by_its_name_and_checked(photos, run):
    key = f"('{photos}', Columns(features=None, label=None))"
    copy = write_dataset(photos, run / ".data" / f"images-{hashlib.sha256(key.encode()).hexdigest()[:16]}")
    mark_finished(run, copy)
    add_a_class(photos)
    with pytest.raises(UsageError, match=r"new classes \(cat\)"):
        dataset_for(photos, run)
    shutil.rmtree(photos / "cat")
    assert dataset_for(photos, run) == copy


def test_a_copy_that_an_earlier_release_split_by_names_is_compared_in_that_way(photos, run, monkeypatch):
    class_folders(photos, {"ant": 30, "bee": 30})
    copy = dataset_for(photos, run)
    by_content = manifest_of(copy)["fingerprint"]
    former = read_manifest(locate(write_dataset(photos, copy, former_split=True)))
    monkeypatch.setattr(own_copies, "read_manifest", lambda _: replace(former, format_version=2))
    os.utime(photos / "ant/000.png", (1, 1))
    mark_finished(run, copy)
    assert manifest_of(dataset_for(photos, run))["fingerprint"] == former.fingerprint != by_content


def test_a_list_of_paths_has_changed_when_a_file_behind_it_has(photos, run):
    labels = photos.parent / "lists/labels.csv"
    labels.parent.mkdir()
    labels.write_text("".join(f"{file},{file.parent.name}\n" for file in sorted(photos.rglob("*.png"))))
    mark_finished(run, dataset_for(labels, run))
    repaint_an_image(photos)
    with pytest.raises(UsageError, match="has changed since"):
        dataset_for(labels, run)
