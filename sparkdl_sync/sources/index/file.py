"""A file of a source, wherever its bytes lie."""

from __future__ import annotations

import contextlib
import io
import itertools
import posixpath
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO, NamedTuple, cast

from sparkdl_sync.images.decode import MAX_IMAGE_BYTES
from sparkdl_sync.storage import Location, locate
from sparkdl_sync.storage.ranged import RangedFile

WHOLE = -1
# Formats that we cannot decode are here too, so that they are reported and not passed over.
IMAGE_EXTENSIONS = tuple(
    ".jpg .jpeg .jpe .jfif .png .bmp .gif .tif .tiff .webp .ppm .pgm .pbm .pnm .avif .jp2 .heic .heif .jxl".split()
)
_REMOTE_THREADS = 8


class File(NamedTuple):
    """A file, an archive's member or a table's row, and where its bytes are."""

    path: str  # within the source, where an archive counts as a folder; a folder's own ends in a slash
    size: int
    stamp: float = 0  # changes when the content does
    container: str = ""  # the URI of what holds the bytes, if that is not the source's root and `path`
    offset: int = WHOLE
    zipped: tuple[int, int, int] | None = None  # a zip member's method, stored size and CRC; `offset` is its header's
    label: str | None = None
    fault: str | None = None  # why it cannot be used
    split: str | None = None  # where its own row names one
    others: str = ""  # its row's other cells, which may say whose image it is

    @property
    def name(self) -> str:
        """The last part of the path."""
        return posixpath.basename(self.path)

    @property
    def is_image(self) -> bool:
        """Whether it is named like an image."""
        return self.path.lower().endswith(IMAGE_EXTENSIONS)

    def home(self, root: Location) -> Location:
        """Give the stored file that holds the bytes."""
        return locate(self.container) if self.container else root / self.path


class Unreadable(NamedTuple):
    """Stands in place of the bytes of a file that cannot be read."""

    reason: str


def is_hidden(path: str) -> bool:
    """Tell whether listings pass a path over. They keep .hoodie, which is the only sign of a Hudi table."""
    parts = [part for part in path.split("/") if part != ".hoodie"]
    return any(part.startswith(".") or part in ("__MACOSX", "@eaDir") for part in parts)


@contextlib.contextmanager
def opened(file: File, root: Location) -> Iterator[BinaryIO]:
    """Open a file to read, inside its archive if it has one."""
    with file.home(root).open() as container:
        yield _within(container, file)


def read_files(files: Sequence[File], root: Location) -> Iterator[tuple[int, bytes | Unreadable]]:
    """Yield each file's index and bytes, in the order that is quickest to read."""
    order = sorted(range(len(files)), key=lambda i: (files[i].container or files[i].path, files[i].offset))
    groups = [list(run) for _, run in itertools.groupby(order, lambda i: files[i].container or files[i].path)]
    if root.is_local:
        for group in groups:
            yield from zip(group, _read_neighbours([files[i] for i in group], root), strict=True)
        return
    # Each read of a remote file waits for a round trip or two.
    pieces = [group[start : start + 16] for group in groups for start in range(0, len(group), 16)]
    with ThreadPoolExecutor(_REMOTE_THREADS) as pool:
        for start in range(0, len(pieces), _REMOTE_THREADS):
            some = pieces[start : start + _REMOTE_THREADS]
            contents = pool.map(lambda piece: list(_read_neighbours([files[i] for i in piece], root)), some)
            for piece, content in zip(some, contents, strict=True):
                yield from zip(piece, content, strict=True)


def _read_neighbours(files: Sequence[File], root: Location) -> Iterator[bytes | Unreadable]:
    """Read files that share a container, opening it once."""
    with contextlib.ExitStack() as stack:
        container: BinaryIO | None = None
        for file in files:
            if file.fault or file.size > MAX_IMAGE_BYTES:
                yield Unreadable(file.fault or f"{file.size:,} bytes is past the limit of {MAX_IMAGE_BYTES:,}")
                continue
            try:
                container = container or stack.enter_context(file.home(root).open())
                # A buffer would read far past a small image.
                raw = getattr(container, "raw", container)
                if file.zipped:
                    content = _within(raw, file).read(file.size + 1)
                else:
                    raw.seek(max(file.offset, 0))
                    content = raw.read() if file.offset == WHOLE else raw.read(file.size)
            except (zipfile.BadZipFile, zlib.error, EOFError, struct.error) as error:
                yield Unreadable(f"it is damaged within its zip file ({error})")
            except OSError as error:
                # Any other error may pass, and skipping the file would make the rows depend on luck.
                lasting = not file.size or isinstance(error, (FileNotFoundError, PermissionError))
                if file.offset != WHOLE or not lasting:
                    raise
                yield Unreadable(error.strerror or str(error))
            else:
                yield content


def _within(container: BinaryIO, file: File) -> BinaryIO:
    if file.offset == WHOLE:
        return container
    if file.zipped is None:

        def read(offset: int, size: int) -> bytes:
            container.seek(file.offset + offset)
            return container.read(size)

        return io.BufferedReader(RangedFile(read, file.size))
    # ZipFile would read the whole directory again in every task.
    # A member's data follows its header, whose last fields give the lengths of a name and of extras.
    container.seek(file.offset + 26)
    container.seek(sum(struct.unpack("<HH", container.read(4))), io.SEEK_CUR)
    member = zipfile.ZipInfo(file.name)
    member.compress_type, member.compress_size, member.CRC = file.zipped
    member.file_size = file.size
    return cast(BinaryIO, zipfile.ZipExtFile(container, "r", member))
