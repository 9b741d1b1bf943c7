"""Keeps what can only be read in order, such as a gzipped tar's members, where it can be read at random."""

from __future__ import annotations

import json
import sys
import zlib
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import BinaryIO

from sparkdl_sync.sources.index.file import File
from sparkdl_sync.storage import Location

_SPOOL_BYTES = 16 * 2**20
_CHUNK = 2**20
_LISTED_AT_ONCE = 4096


class Spool:
    """One task's files in the work folder: the bytes that it copies, and the list of what it found."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._number = 0
        self._pending = bytearray()
        self._uri = str(folder / "0.bytes")

    def add(self, path: str, content: bytes, label: str | None = None, split: str | None = None) -> File:
        """Keep some bytes, and give the file that they now are."""
        stamp = zlib.crc32(content)
        file = File(path, len(content), stamp, self._uri, len(self._pending), label=label, split=split)
        self._pending += content
        if len(self._pending) >= _SPOOL_BYTES:
            self._write_and_advance(bytes(self._pending))
        return file

    def copy(self, path: str, stream: BinaryIO, size: int) -> File:
        """Keep the next `size` bytes of a stream, however many."""
        return (
            self.add(path, read_exactly(stream, size)) if size <= _SPOOL_BYTES else self.copy_whole(path, stream, size)
        )

    def copy_whole(self, path: str, stream: BinaryIO, size: int) -> File:
        """Keep the next `size` bytes of a stream in a file of their own, which can be read at once."""
        if self._pending:
            self._write_and_advance(bytes(self._pending))
        file = File(path, size, 0, self._uri, 0)
        self._write_and_advance(read_exactly(stream, min(_CHUNK, size - done)) for done in range(0, size, _CHUNK))
        return file

    def record(self, files: Iterable[File]) -> None:
        """Write the list of what was found. It appears last, so it marks a task that need not run again."""

        def lines() -> Iterator[bytes]:
            remaining = iter(files)
            while some := list(islice(remaining, _LISTED_AT_ONCE)):
                yield json.dumps(some).encode() + b"\n"
            if self._pending:
                self._write_and_advance(bytes(self._pending))
            yield b"[]\n"

        (self._folder / "files").write(lines())

    def is_recorded(self) -> bool:
        """Tell whether the list is complete. An object store can be left with the first part of one."""
        info = (self._folder / "files").info()
        if info is None or info.size < 3:
            return False
        with (self._folder / "files").open() as file:
            file.seek(info.size - 3)
            return file.read() == b"[]\n"

    def recorded(self) -> list[File]:
        """Read the list of what was found."""
        return [file for line in (self._folder / "files").read().splitlines() for file in decode(line)]

    def _write_and_advance(self, content: bytes | Iterable[bytes]) -> None:
        (self._folder / f"{self._number}.bytes").write(content)
        self._number += 1
        self._uri = str(self._folder / f"{self._number}.bytes")
        self._pending.clear()


def decode(line: bytes) -> list[File]:
    """Read one line of a list of files."""
    # Millions of files share a few containers and labels.
    return [
        File(path, size, stamp, sys.intern(home), offset, zipped and tuple(zipped), label and sys.intern(label), *rest)
        for path, size, stamp, home, offset, zipped, label, *rest in json.loads(line)
    ]


def read_exactly(stream: BinaryIO, size: int) -> bytes:
    """Read so many bytes, or raise EOFError."""
    content = stream.read(size)
    if len(content) < size:
        raise EOFError("it ends early")
    return content
