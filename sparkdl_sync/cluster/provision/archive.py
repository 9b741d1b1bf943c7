"""A tar archive that is streamed to its destination, and named by its content."""

from __future__ import annotations

import hashlib
import tarfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from sparkdl_sync.cluster.provision.memo import remembered, stamp
from sparkdl_sync.console import Progress, say
from sparkdl_sync.errors import SparkdlError
from sparkdl_sync.storage import Location

# Each name in the archive, and the file or the bytes that it holds.
Members = Mapping[str, Path | bytes]
_CHUNK = 8 * 2**20


def digest(members: Members) -> str:
    """Hash the members' names and contents. The hash is remembered until a file's size or times change."""
    # Bytecode follows from its source, and comes and goes as modules are imported.
    counted = [(name, member) for name, member in sorted(members.items()) if "__pycache__" not in name]
    stamps = [(name, member if isinstance(member, bytes) else stamp(member)) for name, member in counted]
    return remembered("digests", stamps, lambda: _hash(counted))


def _hash(members: Iterable[tuple[str, Path | bytes]]) -> str:
    total = hashlib.sha256()
    for name, member in members:
        total.update(ascii((name, _size(member))).encode())
        for chunk in _content(member):
            total.update(chunk)
    return total.hexdigest()[:16]


def cached_path(members: Members, folder: Location, stem: str) -> Location:
    """Give the path in `folder` for an archive with this content."""
    return folder / f"{stem}-{digest(members)}.tar"


def store_once(members: Members, target: Location) -> None:
    """Write the archive unless it is already there."""
    if target.exists():
        say(f"{target.name} is already in {target.parent}.")
    else:
        target.write(packed(members, target))


def packed(members: Members, target: Location) -> Iterator[bytes]:
    """Give the bytes of the archive for `target`. It is compressed unless its name ends in .tar."""
    total = sum(map(_size, members.values()))
    say(f"Packing {total / 1e9:.1f} GB into {target}.")
    with Progress("Packing", total // 10**6, "MB") as progress:
        stream = _tar(members, progress)
        yield from stream if target.name.endswith(".tar") else _gzipped(stream)


def _tar(members: Members, progress: Progress) -> Iterator[bytes]:
    pending = bytearray()
    done = 0
    for name, member in sorted(members.items()):
        header = tarfile.TarInfo(name)
        header.size = _size(member)
        header.mode = 0o755
        # Python trusts bytecode only if its source's time is unchanged.
        header.mtime = int(member.stat().st_mtime) if isinstance(member, Path) else 0
        pending += header.tobuf(tarfile.GNU_FORMAT)
        end = done + header.size
        for chunk in _content(member):
            pending += chunk
            done += len(chunk)
            if len(pending) >= _CHUNK:
                yield bytes(pending)
                pending.clear()
                progress.update(done // 10**6)
        if done != end:
            raise SparkdlError(f"{name} changed while it was being packed. Try again.")
        pending += bytes(-header.size % tarfile.BLOCKSIZE)
    yield bytes(pending) + bytes(2 * tarfile.BLOCKSIZE)


def _gzipped(stream: Iterable[bytes]) -> Iterator[bytes]:
    compressor = zlib.compressobj(level=1, wbits=31)
    yield from filter(None, map(compressor.compress, stream))
    yield compressor.flush()


def _content(member: Path | bytes) -> Iterator[bytes]:
    if isinstance(member, bytes):
        yield member
        return
    with member.open("rb") as file:
        while chunk := file.read(_CHUNK):
            yield chunk


def _size(member: Path | bytes) -> int:
    return len(member) if isinstance(member, bytes) else member.stat().st_size
