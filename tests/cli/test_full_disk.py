"""A full disk ends a command with one line, and the command carries on once there is room."""

import errno
import os
from types import SimpleNamespace

import pytest

import sparkdl_sync as sds
from sparkdl_sync.api import fitting
from sparkdl_sync.runs import events, lease
from sparkdl_sync.storage import locate
from tests.strangers import contents, put
from tests.support import manifest_of, plain_processes, weights_of


def fill_disk(patch, when=lambda: True):
    """Make this process's writes fail as on a full disk, while `when()` holds."""
    sync = os.fsync

    def sync_or_fail(descriptor):
        if when():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    patch.setattr(os, "fsync", sync_or_fail)


def test_a_full_disk_in_prepare_is_one_line_and_the_command_resumes(cli, photos, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        fill_disk(patch, when=lambda: any(tmp_path.glob(".data.partial/dataset/val/*")))
        code, said = cli("prepare", photos, "data")
    (error,) = said[said.index("error:") :].splitlines()
    assert code == 1
    assert error.startswith("error: A disk or quota is full")
    assert str(tmp_path) in error
    assert not (tmp_path / "data").exists()

    code, said = cli("prepare", photos, "data")
    assert (code, "Resuming: 1 of 2 files" in said) == (0, True), said
    assert manifest_of(tmp_path / "data")["splits"]["train"]["rows"] == 9
    assert [entry.name for entry in tmp_path.iterdir()] == ["data"]


@pytest.fixture(scope="module")
def resumed(dataset, exact_settings, tmp_path_factory):
    """The disk fills after a run's first checkpoint. The user puts files in the run, and calls `fit` again."""
    folder = tmp_path_factory.mktemp("resumed")

    def fit():
        checkpoint = {"every_steps": 4, "keep": 1}
        settings = exact_settings | {"device": "cpu", "checkpoint": checkpoint}
        return sds.fit("small-images", data=dataset, run=folder, workers=1, **settings)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fitting, "on_spark", lambda _: plain_processes)
        with pytest.MonkeyPatch.context() as disk:
            fill_disk(disk, when=lambda: any(folder.glob("checkpoints/step-*.json")))
            with pytest.raises(sds.SparkdlError) as failure:
                fit()
        names = ["notes.md", ".git/HEAD", "model/README.md", ".lease/notes.md", ".events/notes.md"]
        copies = ["checkpoints/step-000000004.safetensors.keep", "checkpoints/step-4.json"]
        strangers = put(folder, *names, *copies)
        return SimpleNamespace(error=str(failure.value), strangers=strangers, folder=folder, run=fit())


def test_fit_resumes_in_the_same_process_after_a_full_disk(resumed, exact_run):
    assert resumed.error.startswith("A disk or quota is full")
    stored = events.read_events(locate(resumed.folder / "events.jsonl"))
    assert [event["from_step"] > 0 for event in stored if event["kind"] == "attempt"] == [False, True]
    assert weights_of(resumed.run) == weights_of(exact_run)


def test_workers_leave_a_users_files_in_the_run(resumed):
    assert contents(resumed.folder).items() >= resumed.strangers.items()


def test_a_lease_is_released_on_a_full_disk_for_other_processes_too(tmp_path, monkeypatch):
    with lease.hold(locate(tmp_path)):
        fill_disk(monkeypatch)
    monkeypatch.setattr(lease, "_is_dead", lambda _: False)
    assert lease.holder(locate(tmp_path)) is None


def test_a_lease_that_storage_could_not_release_is_free_for_its_own_process(tmp_path):
    def fail(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    with pytest.MonkeyPatch.context() as patch, lease.hold(locate(tmp_path)):
        fill_disk(patch)
        patch.setattr(os, "rename", fail)
    assert not locate(tmp_path / "1.json").read_json()["released"]
    assert lease.holder(locate(tmp_path)) is None
