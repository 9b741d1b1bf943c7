"""Lists the members of zip and tar files. Only a compressed tar's are copied out."""

from __future__ import annotations

import bz2
import contextlib
import gzip
import json
import lzma
import posixpath
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, cast

from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources.index.file import File, is_hidden
from sparkdl_sync.sources.index.spool import Spool
from sparkdl_sync.text import decode_text

MAX_NESTING = 3
# Images hardly compress, so a real archive is nowhere near this.
MAX_EXPANSION = 100
FREE_BYTES = 256 * 2**20
_MAX_HEADER_BYTES = 2**20
_MAX_LABEL_BYTES = 64 * 1024
_ZIP_ENCRYPTED = 0x1
_ZIP_UTF_8 = 0x800
_SUFFIX = re.compile(r"\.(zip|tar|tgz|tbz2|txz|tar\.(gz|bz2|xz))$", re.IGNORECASE)
_DECOMPRESSORS: dict[bytes, Callable[[BinaryIO], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, RecursionError)


def is_archive(file: File) -> bool:
    """Tell whether a file is named like a zip or a tar."""
    return bool(_SUFFIX.search(file.path))


def folder_of(archive: File) -> str:
    """Give the folder that an archive stands for."""
    return _SUFFIX.sub("", archive.path)


def members(archive: File, stream: BinaryIO, spool: Spool) -> Iterator[File]:
    """Yield an archive's files, by their paths within it. It must have a `container`, and not itself be zipped."""
    head = stream.read(265)
    stream.seek(0)
    # A plain tar begins with its first member's name, which may look like any other format's mark.
    is_plain_tar = head[257:262] == b"ustar"
    decompress = next((opener for mark, opener in _DECOMPRESSORS.items() if head.startswith(mark)), None)
    try:
        if head.startswith((b"PK\3\4", b"PK\5\6")) and not is_plain_tar:
            yield from _zip(archive, stream)
        elif decompress and not is_plain_tar:
            yield from _tar(archive, _Guarded(decompress(stream), archive), spool, packed=True)
        else:
            yield from _tar(archive, _Guarded(stream, archive), spool, packed=False)
    except _DAMAGE as error:
        raise UsageError(f"{archive.path} is cut short or damaged ({error}). Download or copy it again.") from None


def require_no_bomb(archive: File, unpacked: int) -> None:
    """Refuse a file that unpacks to far more than its own size."""
    if unpacked > FREE_BYTES + MAX_EXPANSION * archive.size:
        raise UsageError(
            f"{archive.path} unpacks to more than {MAX_EXPANSION} times its size, which is the limit. "
            "If you trust it, unpack it yourself."
        )


def _zip(archive: File, stream: BinaryIO) -> Iterator[File]:
    with zipfile.ZipFile(stream) as directory:
        listed = directory.infolist()
    require_no_bomb(archive, sum(member.file_size for member in listed))
    for member in listed:
        name = member.filename
        if not member.flag_bits & _ZIP_UTF_8:
            with contextlib.suppress(UnicodeError):  # macOS and Linux write UTF-8 without saying so.
                name = name.encode("cp437").decode()
        if (path := _clean(name.replace("\\", "/"), member.is_dir())) is None:
            continue
        if member.flag_bits & _ZIP_ENCRYPTED or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise UsageError(f"{archive.path} is encrypted, or compressed by a method other than deflate. Unpack it.")
        place = max(archive.offset, 0) + member.header_offset
        zipped = (member.compress_type, member.compress_size, member.CRC)
        yield File(path, member.file_size, member.CRC, archive.container, place, zipped)


class _Guarded:
    """A tar's bytes, within the limits. tarfile would believe any size that a header gives."""

    def __init__(self, stream: BinaryIO, archive: File) -> None:
        self.stream = stream
        self._archive = archive
        self.last = b""
        self.tell = stream.tell

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _MAX_HEADER_BYTES:
            raise tarfile.ReadError(f"a header has more than {_MAX_HEADER_BYTES:,} bytes")
        self.reach(self.tell() + size)
        self.last = self.stream.read(size)
        return self.last

    def seek(self, position: int) -> int:
        self.reach(position)
        return self.stream.seek(position)

    def reach(self, position: int) -> None:
        require_no_bomb(self._archive, position)


def _tar(archive: File, guarded: _Guarded, spool: Spool, *, packed: bool) -> Iterator[File]:
    tar = tarfile.TarFile(fileobj=cast(BinaryIO, guarded), encoding="utf-8")
    while (member := tar.next()) is not None:
        tar.members.clear()  # type: ignore[attr-defined]
        if member.size < 0:
            raise tarfile.ReadError("a size is negative")
        guarded.reach(member.offset_data + member.size)
        if (path := _clean(member.name, member.isdir())) is None:
            continue
        if not member.isfile() or member.issparse():
            yield File(
                path, 0, fault="it is a link or a special file in an archive; pack it with tar -h --hard-dereference"
            )
        elif path.lower().endswith((".cls", ".json")) and member.size <= _MAX_LABEL_BYTES:
            yield File(path, 0, label=_label(path, guarded.read(member.size)), fault="it is a label")
        elif packed:
            yield spool.copy(path, guarded.stream, member.size)
        else:
            yield File(path, member.size, archive.stamp, archive.container, max(archive.offset, 0) + member.offset_data)
    # tarfile takes a cut or damaged header for the end.
    if guarded.last != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("it has no end mark")
    while packed and guarded.read(_MAX_HEADER_BYTES):
        pass  # The checksum comes last.


def _label(path: str, content: bytes) -> str | None:
    """Read the class in a WebDataset's .cls or .json file. There are too many for the driver to read."""
    if path.lower().endswith(".cls"):
        return decode_text(content, path).strip() or None
    with contextlib.suppress(ValueError, RecursionError, AttributeError):
        values = json.loads(content)
        label = next((values.get(key) for key in ("label", "cls", "class") if values.get(key) is not None), None)
        return str(label) if isinstance(label, (str, int)) else None
    return None


def _clean(name: str, is_folder: bool) -> str | None:
    path = posixpath.normpath(f"/{name}").lstrip("/")
    if not path or is_hidden(path):
        return None
    return f"{path}/" if is_folder else path
