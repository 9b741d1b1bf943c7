"""Whatever holds rows is closed to other users at every moment, until its owner opens it."""

import contextlib
import json
import os
import stat
import struct
import subprocess
import sys

import numpy as np
import pytest

from sparkdl_sync.cluster.spark.executors import Executors
from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.driver import planning
from sparkdl_sync.storage import locate
from tests import inline
from tests.driver.test_own_copies import dataset_for
from tests.support import require, train_locally, user_environment
from tests.tables import write_typed_table

ACL = "system.posix_acl_access"


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def open_files(top):
    """List the files that the group or others can reach from a folder, and read."""
    paths = [path for path in top.iterdir() if mode(path) & 0o077]
    return [found for path in paths for found in (open_files(path) if path.is_dir() else [path.name])]


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def ever_open(monkeypatch, tmp_path):
    """The names of the files in `tmp_path` that were open just before or after any flush or rename."""
    seen = set()

    def look():
        with contextlib.suppress(FileNotFoundError):  # A lease's thread has renamed a file.
            seen.update(open_files(tmp_path))

    def watched(call):
        def watching(*arguments, **options):
            look()
            call(*arguments, **options)
            look()

        return watching

    for name in ("fsync", "rename", "replace"):
        monkeypatch.setattr(os, name, watched(getattr(os, name)))
    return seen


@pytest.mark.parametrize(
    ("line", "is_folder"),
    [
        ("prepare {photos} out --overwrite", True),
        ("predict {run} {photos}/val out.csv --overwrite", False),
        ("predict {run} {photos}/val out --output embedding --overwrite", True),
        ("report {run} --out out.html", False),
        ("inspect {data} --sheet out.png", False),
    ],
)
def test_an_output_is_private_until_its_owner_opens_it(
    line, is_folder, cli, photos, exact_run, dataset, tmp_path, ever_open
):
    words = line.format(photos=photos, run=exact_run.path, data=dataset).split()
    out = tmp_path / next(word for word in words if word.startswith("out"))
    assert cli(*words)[0] == 0
    assert (mode(out), ever_open) == (0o700 if is_folder else 0o600, set())
    for chosen in (0o755, 0o750):
        out.chmod(chosen)
        assert (cli(*words)[0], mode(out)) == (0, chosen)
    # Making a place for it is no wish to share it.
    locate(out).remove()
    out.mkdir() if is_folder else out.touch()
    assert (cli(*words)[0], mode(out) & 0o077) == (0, 0)


@pytest.mark.parametrize("is_made_first", [False, True])
def test_a_run_is_private_and_names_the_columns_that_it_carries(
    is_made_first, tmp_path, tmp_path_factory, ever_open, capsys
):
    numbers = np.linspace(-1, 1, 12)
    table = write_typed_table(tmp_path_factory.mktemp("table"), numbers, np.arange(12) % 3, numbers + 5)
    folder = tmp_path / "run"
    if is_made_first:
        folder.mkdir()
    settings = {"gangs": inline.in_this_process, "batch_size": 4, "micro_batch": 4}
    train_locally(table, folder, 1, "tabular", max_steps=1, **settings)
    assert (mode(folder), ever_open) == (0o700, set())
    assert "for anyone who gets it to read: shop." in capsys.readouterr().err
    assert json.loads((folder / "model" / "model.json").read_text())["vocabularies"] == ["shop"]
    folder.chmod(0o755)
    train_locally(table, folder, 1, "tabular", max_steps=2, **settings)
    assert "model.safetensors" in open_files(tmp_path)


def test_a_copy_of_rows_is_private_even_in_a_run_that_is_open(tmp_path, photos, cli, monkeypatch, ever_open):
    monkeypatch.setattr(Executors, "keep_running", lambda _: None)
    (tmp_path / "run" / ".data").mkdir(parents=True)
    (tmp_path / "run").chmod(0o777)
    copy = dataset_for(photos, tmp_path / "run")
    assert list(copy.rglob("*.parquet"))
    assert (mode(tmp_path / "run"), mode(copy.parent), ever_open) == (0o777, 0o700, set())


def test_plans_copy_of_a_table_is_private(tmp_path, tmp_path_factory, monkeypatch, ever_open):
    table = tmp_path_factory.mktemp("table") / "rows.csv"
    table.write_text("size,label\n" + "".join(f"{n / 7},{n % 2}\n" for n in range(100)))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with planning.dataset_to_time(resolve("tabular", {}), locate(table), None, 1) as copy:
        assert locate(tmp_path).contains(copy)
        assert (copy / "train").list()
    assert (ever_open, os.listdir(tmp_path)) == (set(), [])


def acl_with_a_reader(user):
    """Encode user::rw-, user:USER:r--, group::---, mask::r--, other::--- as Linux stores it."""
    entries = [(1, 6, -1), (2, 4, user), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def test_a_replaced_file_keeps_its_group_and_its_acl_and_gains_no_other(tmp_path, monkeypatch):
    require(root=True)
    shared, plain = tmp_path / "shared", tmp_path / "plain"
    for file in (shared, plain):
        file.write_bytes(b"old")
        file.chmod(0o640)
        os.chown(file, -1, 4321)
    os.setxattr(shared, ACL, acl_with_a_reader(1234))
    os.setxattr(tmp_path, "system.posix_acl_default", acl_with_a_reader(666))
    for file in (shared, plain):
        locate(file).write(b"new")
        assert (mode(file), file.stat().st_gid) == (0o640, 4321)
    assert (os.getxattr(shared, ACL), ACL in os.listxattr(plain)) == (acl_with_a_reader(1234), False)

    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "chown", refuse)
    locate(plain).write(b"by a user who is not in the group")
    assert mode(plain) == 0o600


def test_the_rows_that_our_spark_shuffles_are_private(tmp_path):
    program = """
import glob, os, sys
from sparkdl_sync.cluster.spark.session import spark_context
with spark_context("local[1]"):
    print(*(oct(os.stat(folder).st_mode & 0o777) for folder in glob.glob(sys.argv[1] + "/blockmgr-*")))
"""
    variables = user_environment(SPARK_LOCAL_DIRS=str(tmp_path))
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path], env=variables, text=True) == "0o700\n"
