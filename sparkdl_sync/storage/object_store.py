"""S3 and Google Cloud Storage, through pyarrow.

An object appears whole, but there is no rename or exclusive create, so these are imitated.
A folder exists while there are objects under it. Other tools also leave a marker object for it, and we do not.
"""

from __future__ import annotations

import contextlib
import datetime
import functools
import io
import os
import posixpath
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

import pyarrow as pa
from pyarrow import fs

from sparkdl_sync.console import say
from sparkdl_sync.environ import variables_set
from sparkdl_sync.storage.filesystem import Access, Content, FileSystem, Info, chunks
from sparkdl_sync.storage.gcs_settings import GcsSettings
from sparkdl_sync.storage.hadoop_settings import hadoop_settings, hadoop_user
from sparkdl_sync.storage.ranged import BUFFER_BYTES, RangedFile, changed_error
from sparkdl_sync.storage.s3_settings import S3Settings

_COPY_THREADS = 16
_REQUEST_SECONDS = 60
_MOST_READS = 20
_changing_variables = threading.Lock()


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    """Let a failure to get Google's token be retried. pyarrow raises its base class for it, which is no OSError."""
    try:
        yield
    except pa.ArrowException as error:
        if type(error) is not pa.ArrowException:
            raise
        raise OSError(str(error)) from None


class ObjectStore(FileSystem):
    """The `FileSystem` of one bucket."""

    def __init__(self, scheme: str, bucket: str) -> None:
        self._bucket = bucket
        self._url = f"{scheme}://{bucket}"
        hadoop = hadoop_settings()
        self._s3 = None if scheme == "gs" else S3Settings(bucket, hadoop, os.environ)
        self._store = _s3_client(self._s3) if self._s3 else _gcs_client(GcsSettings(hadoop, os.environ, hadoop_user()))

    @_as_os_errors()
    def info(self, path: str) -> Info | None:
        info = self._store.get_file_info(self._key(path))
        return None if info.type == fs.FileType.NotFound else _info(info)

    @_as_os_errors()
    def list(self, path: str) -> list[Info]:
        # On Google's store, pyarrow's plain listing leaves out every folder that has no marker.
        selector = fs.FileSelector(self._key(path), allow_not_found=True, recursive=not self._s3)
        entries: dict[str, Info] = {}
        for found in self._store.get_file_info(selector):
            name, _, deeper = found.path.removeprefix(f"{self._key(path)}/").partition("/")
            if found.is_file and not deeper:
                entries[name] = _info(found)
            elif name:
                entries.setdefault(name, Info(name, True, 0, 0))
        return list(entries.values())

    @_as_os_errors()
    def open(self, path: str) -> BinaryIO:
        for _ in range(_MOST_READS):
            file = self._store.open_input_file(self._key(path))
            if file.closed:
                continue  # On Google's store, that is how pyarrow shows a version that has just been replaced.
            if file.size() > BUFFER_BYTES:
                ranges = RangedFile(functools.partial(self._read_range, path, file), file.size())
                return io.BufferedReader(ranges, BUFFER_BYTES)
            # A small object is read at once, so that it can be opened again if it has just been replaced.
            with file, contextlib.suppress(FileNotFoundError):
                content = file.read_at(file.size(), 0) if file.size() else b""
                if self._is_whole(path, content):
                    return io.BytesIO(content)
        raise changed_error(self._url + path)

    @_as_os_errors()
    def write(self, path: str, content: Content, *, exclusive: bool, access: Access | None) -> None:
        self._require_writable()
        if exclusive and self.info(path):
            raise FileExistsError(self._key(path))
        try:
            with self._store.open_output_stream(self._key(path), compression=None) as file:
                for chunk in chunks(content):
                    file.write(chunk)
        except BaseException:
            # Closing publishes whatever part of a stream was sent.
            if not isinstance(content, bytes):
                with contextlib.suppress(OSError):
                    self._store.delete_file(self._key(path))
            raise

    @_as_os_errors()
    def rename(self, source: str, target: str) -> None:
        def copy(key: str) -> None:
            self._store.copy_file(key, self._key(target) + key.removeprefix(self._key(source)))

        self._require_writable()
        info = self.info(source)
        if info is None:
            raise FileNotFoundError(f"{self._url}{source} does not exist.")
        if info.is_dir:
            own, deeper = self._files(source)
            for keys in (deeper, own):
                with ThreadPoolExecutor(_COPY_THREADS) as pool:
                    list(pool.map(copy, keys))
        else:
            copy(self._key(source))
        self.remove(source)

    @_as_os_errors()
    def remove(self, path: str) -> None:
        info = self.info(path)
        if info is not None and not info.is_dir:
            self._store.delete_file(self._key(path))
        elif info is not None:
            own, _ = self._files(path)
            for key in own:
                self._store.delete_file(key)
            self._delete_folder(path)

    @_as_os_errors()
    def _read_range(self, path: str, file: pa.NativeFile, offset: int, length: int) -> bytes:
        # Google's client reads the version that it opened, and takes it for absent once it has been replaced.
        with contextlib.suppress(FileNotFoundError):
            content: bytes = file.read_at(length, offset)
            if len(content) == length:
                return content
        raise changed_error(self._url + path)

    def _is_whole(self, path: str, content: bytes) -> bool:
        """Tell whether a read was of a whole object. S3's client cuts a newer version to the size that it opened.

        Only our JSON files are replaced while others read them, so no other file costs this request.
        """
        if not self._s3 or not path.endswith((".json", ".jsonl")):
            return True
        info = self.info(path)
        return info is not None and info.size == len(content)

    def _delete_folder(self, path: str) -> None:
        if self._key(path) == self._bucket:
            self._store.delete_dir_contents(self._bucket, missing_dir_ok=True)  # The bucket itself stays.
            return
        try:
            self._store.delete_dir(self._key(path))
        except OSError:
            # On Google's store, pyarrow deletes all that is in a folder, and then fails if it has no marker.
            if self.info(path):
                raise

    def _files(self, path: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """List a folder's own files, and those deeper. Its own vouch for the rest, so they come last and go first."""
        found = self._store.get_file_info(fs.FileSelector(self._key(path), recursive=True))
        keys = {info.path for info in found if info.is_file}
        own = {key for key in keys if posixpath.dirname(key) == self._key(path)}
        return tuple(own), tuple(keys - own)

    def _require_writable(self) -> None:
        if self._s3:
            self._s3.require_writable()

    def _key(self, path: str) -> str:
        return f"{self._bucket}{path}".rstrip("/")


def _s3_client(settings: S3Settings) -> fs.S3FileSystem:
    options = settings.client_options(fs.resolve_s3_region)
    for warning in settings.warnings():
        say(warning)
    if settings.is_other_server():
        # Many S3-compatible servers refuse the trailing checksums that AWS's client sends by default.
        os.environ.setdefault("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
    return fs.S3FileSystem(**options, request_timeout=_REQUEST_SECONDS)


def _gcs_client(settings: GcsSettings) -> fs.GcsFileSystem:
    # Google's client would otherwise repeat a failing request for 15 minutes, in silence.
    options = settings.client_options() | {"retry_time_limit": datetime.timedelta(seconds=_REQUEST_SECONDS)}
    key_file = settings.key_file()
    if key_file is None:
        return fs.GcsFileSystem(**options)
    # The client takes a key only from this variable, and reads it as it is made.
    with _changing_variables, variables_set({"GOOGLE_APPLICATION_CREDENTIALS": key_file}):
        return fs.GcsFileSystem(**options)


def _info(info: fs.FileInfo) -> Info:
    return Info(info.base_name, not info.is_file, info.size or 0, info.mtime_ns or 0)
