import errno
import io

import pytest

from sparkdl_sync.runs.checkpoints import Checkpoints
from sparkdl_sync.storage import locate
from sparkdl_sync.storage.local import LocalFileSystem
from sparkdl_sync.storage.retries import retrying
from tests.support import write_checkpoint


@pytest.fixture
def failing(monkeypatch):
    """Makes an operation of the local disk fail a number of times, and gives the list of its calls."""

    def fail(name, times, number=errno.EIO):
        real, calls = getattr(LocalFileSystem, name), []

        def operation(self, *arguments, **options):
            calls.append(arguments)
            if len(calls) <= times:
                raise OSError(number, "it failed")
            return real(self, *arguments, **options)

        monkeypatch.setattr(LocalFileSystem, name, operation)
        return calls

    return fail


def test_checkpoints_are_written_and_found_through_passing_errors(failing, tmp_path):
    calls = [failing(name, 2) for name in ("write", "list", "open", "info")]
    with retrying(30, print):
        write_checkpoint(Checkpoints(locate(tmp_path)), 5, b"tensors", {}, keep=1)
        assert Checkpoints(locate(tmp_path)).newest(print).tensors[0].read() == b"tensors"
    assert all(len(made) > 2 for made in calls)


def test_an_error_that_lasts_is_raised_and_never_means_no_checkpoint(failing, tmp_path):
    failing("list", 1000)
    with retrying(0.2, print), pytest.raises(OSError, match="it failed"):
        Checkpoints(locate(tmp_path)).newest(print)


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EACCES])
def test_what_waiting_cannot_cure_is_raised_at_once(failing, tmp_path, number):
    calls = failing("write", 1, number)
    with retrying(30, print), pytest.raises(OSError, match="it failed"):
        locate(tmp_path / "file").write(b"")
    assert len(calls) == 1


def test_a_read_carries_on_from_where_it_failed(monkeypatch):
    data, failed = bytes(range(256)) * 1000, []

    class Flaky(io.BytesIO):
        def read(self, size):
            if self.tell() and not failed:
                failed.append(super().read(10))
                raise OSError(errno.EIO, "it failed")
            return super().read(size)

    monkeypatch.setattr(LocalFileSystem, "open", lambda *_: Flaky(data))
    with retrying(30, print), locate("/any").open() as file:
        assert file.read(100_000) + file.read() == data
    assert failed
