"""Seekable files over a function that reads a range of bytes."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable
from typing import Any, BinaryIO, TypeVar

from sparkdl_sync.storage.retries import with_retries

T = TypeVar("T")

BUFFER_BYTES = 256 * 1024


def changed_error(where: str) -> OSError:
    """Give the error for a file whose ranges would no longer be of one version."""
    return OSError(f"{where} was replaced or cut short while it was being read. Read it again.")


class RangedFile(io.RawIOBase):
    """A file of `size` bytes, which `read(offset, length)` fetches."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read = read
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readall(self) -> bytes:
        return self._take(self._size)

    def readinto(self, buffer: Any) -> int:
        data = self._take(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _take(self, size: int) -> bytes:
        size = min(size, self._size - self._position)
        data = self._read(self._position, size) if size > 0 else b""
        self._position += len(data)
        return data


class RetryingFile(RangedFile):
    """A file that is opened again after an error, and carries on from where it was."""

    def __init__(self, where: object, opener: Callable[[], BinaryIO]) -> None:
        self._where = where
        self._opener = opener
        self._file: BinaryIO | None = None
        super().__init__(self._range, self._using(lambda file: file.seek(0, io.SEEK_END)))

    def close(self) -> None:
        self._drop()
        super().close()

    def _range(self, offset: int, size: int) -> bytes:
        def read(file: BinaryIO) -> bytes:
            file.seek(offset)
            return file.read(size)

        return self._using(read)

    def _using(self, action: Callable[[BinaryIO], T]) -> T:
        def attempt() -> T:
            try:
                self._file = self._file or self._opener()
                return action(self._file)
            except OSError:
                self._drop()
                raise

        return with_retries(self._where, attempt)

    def _drop(self) -> None:
        file = self._file
        self._file = None
        if file is not None:
            with contextlib.suppress(OSError):
                file.close()
