"""S3 and Google Cloud Storage, through pyarrow.

An object appears whole, but there is no rename or exclusive create, so these are imitated.
"""

from __future__ import annotations

import contextlib
import os
import posixpath
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO, cast

from pyarrow import fs

from sparkdl_sync.storage.filesystem import Content, FileSystem, Info, chunks
from sparkdl_sync.storage.hadoop_settings import hadoop_settings

_COPY_THREADS = 16


class ObjectStore(FileSystem):
    """The `FileSystem` of one bucket."""

    def __init__(self, scheme: str, bucket: str) -> None:
        self._bucket = bucket
        self._store = fs.GcsFileSystem() if scheme == "gs" else _s3(bucket)

    def info(self, path: str) -> Info | None:
        info = self._store.get_file_info(self._key(path))
        return None if info.type == fs.FileType.NotFound else _info(info)

    def list(self, path: str) -> list[Info]:
        return list(map(_info, self._store.get_file_info(fs.FileSelector(self._key(path), allow_not_found=True))))

    def open(self, path: str) -> BinaryIO:
        return cast(BinaryIO, self._store.open_input_file(self._key(path)))

    def write(self, path: str, content: Content, *, exclusive: bool) -> None:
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
                    self.remove(path)
            raise

    def rename(self, source: str, target: str) -> None:
        def copy(key: str) -> None:
            self._store.copy_file(key, self._key(target) + key.removeprefix(self._key(source)))

        info = self.info(source)
        if info and info.is_dir:
            own, deeper = self._files(source)
            for keys in (deeper, own):
                with ThreadPoolExecutor(_COPY_THREADS) as pool:
                    list(pool.map(copy, keys))
        else:
            copy(self._key(source))
        self.remove(source)

    def remove(self, path: str) -> None:
        info = self.info(path)
        if info is not None and not info.is_dir:
            self._store.delete_file(self._key(path))
        elif info is not None:
            own, _ = self._files(path)
            for key in own:
                self._store.delete_file(key)
            self._store.delete_dir(self._key(path))

    def resolve(self, path: str) -> str:
        return path

    def _files(self, path: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """List a folder's own files, and those deeper. Its own vouch for the rest, so they come last and go first."""
        found = self._store.get_file_info(fs.FileSelector(self._key(path), recursive=True))
        keys = {info.path for info in found if info.is_file}
        own = {key for key in keys if posixpath.dirname(key) == self._key(path)}
        return tuple(own), tuple(keys - own)

    def _key(self, path: str) -> str:
        return f"{self._bucket}{path}".rstrip("/")


def _s3(bucket: str) -> fs.S3FileSystem:
    """Connect to S3. Hadoop's fs.s3a settings reach every container, so they come before AWS's usual sources."""
    settings = hadoop_settings()

    def setting(name: str) -> str | None:
        return settings.get(f"fs.s3a.bucket.{bucket}.{name}") or settings.get(f"fs.s3a.{name}") or None

    endpoint = setting("endpoint") or os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    region = setting("endpoint.region") or os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    if endpoint:
        # Many S3-compatible servers refuse the trailing checksums that AWS's client sends by default.
        os.environ.setdefault("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
    return fs.S3FileSystem(
        access_key=setting("access.key"),
        secret_key=setting("secret.key"),
        session_token=setting("session.token"),
        endpoint_override=endpoint,
        scheme="http" if setting("connection.ssl.enabled") == "false" else "https",
        region=region or ("us-east-1" if endpoint else fs.resolve_s3_region(bucket)),
        request_timeout=60,
    )


def _info(info: fs.FileInfo) -> Info:
    return Info(info.base_name, not info.is_file, info.size or 0, info.mtime_ns or 0)
