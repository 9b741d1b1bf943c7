"""Makes files that sparkdl-sync did not write, and reads a folder whole to show that they are unchanged."""

import io
import os

import pyarrow as pa
import pyarrow.parquet as pq

from tests import images


def _parquet():
    buffer = io.BytesIO()
    pq.write_table(pa.table({"customer": [1, 2], "spent": [3.5, 4.5]}), buffer)
    return buffer.getvalue()


_CONTENT_BY_EXTENSION = {
    ".csv": b"id,label\r\na.jpg,cat\r\n",
    ".html": b'<!doctype html><html lang="en"><title>My thesis</title></html>',
    ".jpg": images.encoded(images.pixels(1), "JPEG"),
    ".json": b'{"format_version": 1, "owner": "me"}',
    ".parquet": _parquet(),
    ".png": images.encoded(images.pixels(2)),
    ".svg": b'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 9 9"></svg>',
}


def put(folder, *paths):
    """Write a valid file of each path's type, and give the contents by path."""
    written = {}
    for path in paths:
        file = folder / path
        file.parent.mkdir(parents=True, exist_ok=True)
        written[path] = _CONTENT_BY_EXTENSION.get(file.suffix, b"A year of work.\n")
        file.write_bytes(written[path])
    return written


def edit(file, at=-2):
    """Change one byte of a file, and keep its size and its time of modification."""
    before = file.stat()
    content = bytearray(file.read_bytes())
    content[at % len(content)] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def contents(folder):
    """Give every file's bytes by its path, hidden files too."""
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
