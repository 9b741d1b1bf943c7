"""An output is replaced only while it is as we wrote it, at any size."""

import shutil
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparkdl_sync.errors import UsageError
from sparkdl_sync.storage import Location, locate, receipts, replacing
from sparkdl_sync.storage.replacing import Output, put_in_place, require_replaceable
from tests.strangers import edit, put

TABLE = Output("a table", kind="table", marker="_SUCCESS")
NAMES = ["_SUCCESS", "a.csv", "inner/b.csv"]


def written(folder, digests=None):
    put(folder / "made", *NAMES)
    put_in_place(locate(folder / "made"), locate(folder / "out"), TABLE, digests)
    return folder / "out"


@settings(max_examples=30)
@given(name=st.sampled_from(NAMES), at=st.integers(0, 99), is_large=st.booleans())
def test_any_edit_is_noticed_though_it_keeps_the_size_and_the_time(name, at, is_large, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(receipts, "LARGE_BYTES", 0 if is_large else 1000)
        out = written(tmp_path_factory.mktemp("edits"))
        require_replaceable(locate(out), TABLE)
        time.sleep(0.01)  # The kernel's clock for files ticks every few milliseconds.
        edit(out / name, at)
        with pytest.raises(UsageError, match=f"Its {name} changed"):
            require_replaceable(locate(out), TABLE)


def test_a_large_output_is_read_again_only_where_it_was_touched(tmp_path, monkeypatch):
    put(tmp_path / "source", *NAMES)
    digests = {name: locate(tmp_path / "source" / name).sha256() for name in NAMES}
    hashed = []
    sha256 = Location.sha256
    monkeypatch.setattr(receipts, "LARGE_BYTES", 0)
    monkeypatch.setattr(Location, "sha256", lambda file: hashed.append(file.name) or sha256(file))
    out = written(tmp_path, digests)
    require_replaceable(locate(out), TABLE)
    assert hashed == []
    time.sleep(0.01)
    (out / "a.csv").touch()
    for _ in range(2):
        require_replaceable(locate(out), TABLE)
    assert hashed == ["a.csv"]


def test_a_copy_of_a_folder_is_ours_too_and_one_without_its_receipt_is_refused_with_a_command(tmp_path):
    copy = shutil.copytree(written(tmp_path), tmp_path / "my copy")
    require_replaceable(locate(copy), TABLE)
    (copy / receipts.NAME).unlink()
    with pytest.raises(UsageError, match=f"earlier release.*: rm -r '{copy}'$"):
        require_replaceable(locate(copy), TABLE)
    (copy / "_SUCCESS").unlink()
    with pytest.raises(UsageError, match=r"choose another path\.$"):
        require_replaceable(locate(copy), TABLE)


def test_a_file_is_still_ours_after_a_writer_died_between_the_receipt_and_the_file(tmp_path):
    file = locate(tmp_path / "out.csv")
    replacing.write(file, TABLE, b"first")
    (tmp_path / "made").write_bytes(b"second")
    with pytest.raises(KeyboardInterrupt), receipts.Receipt(file, TABLE.kind).moving(locate(tmp_path / "made"), {}):
        raise KeyboardInterrupt
    replacing.write(file, TABLE, iter([b"th", b"ird"]))
    assert require_replaceable(file, TABLE).read() == b"third"
