"""Works out when this process will lose its access to a secured HDFS."""

from __future__ import annotations

import io
import os
import re
from pathlib import Path
from typing import NamedTuple

from sparkdl_sync.storage import kerberos
from sparkdl_sync.storage.hadoop_settings import CONTAINER_PROPERTIES, hadoop_settings, seconds_setting

# hdfs-native passes over a token that has less than this left.
_UNUSED_SECONDS = 60
_RENEW_INTERVAL = "dfs.namenode.delegation.token.renew-interval"
_MAKES_TOKENS = re.compile(rb"^spark\.(kerberos\.keytab=|yarn\.keytab=|kerberos\.renewal\.credentials=ccache)", re.M)
TOKEN_FILE_VARIABLE = "HADOOP_TOKEN_FILE_LOCATION"
# The magic word, and the version for Hadoop's Writable encoding, in which NodeManagers write the file.
_TOKEN_FILE_START = b"HDTS\0"
_TOKEN_KIND = b"HDFS_DELEGATION_TOKEN"


class Expiry(NamedTuple):
    """When some credentials expire, in seconds since the epoch, and what they are called."""

    time: float
    what: str


def expiry() -> Expiry | None:
    """Give the expiry of the credentials that this process uses for HDFS, or None if they last."""
    settings = hadoop_settings()
    if not kerberos.is_secured(settings) or kerberos.keytab():
        return None
    if held := _hdfs_tokens():
        ends = [token.ends - _UNUSED_SECONDS for token in held]
        if not _tokens_are_renewed():
            ends += [token.issued + seconds_setting(settings, _RENEW_INTERVAL, 86_400) for token in held]
        return Expiry(min(ends), "HDFS delegation token")
    ticket = kerberos.ticket()
    return Expiry(ticket.expires, "Kerberos ticket") if ticket else None


def _tokens_are_renewed() -> bool:
    """Tell whether this container's tokens are those of the submission. YARN renews none that Spark makes later."""
    return not (CONTAINER_PROPERTIES.exists() and _MAKES_TOKENS.search(CONTAINER_PROPERTIES.read_bytes()))


class Token(NamedTuple):
    """A token's dates, in seconds since the epoch. No renewal takes it past `ends`."""

    issued: float
    ends: float


def _hdfs_tokens() -> list[Token]:
    """List the delegation tokens for HDFS that YARN has given to this container. Another encoding gives none."""
    path = os.environ.get(TOKEN_FILE_VARIABLE, "")
    stream = io.BytesIO(Path(path).read_bytes() if os.path.isfile(path) else b"")
    if stream.read(len(_TOKEN_FILE_START)) != _TOKEN_FILE_START:
        return []
    tokens = []
    for _ in range(_number(stream)):
        _alias, identifier, _password, kind, _service = (_field(stream) for _ in range(5))
        if kind == _TOKEN_KIND:
            tokens.append(_dates(identifier))
    return tokens


def _dates(identifier: bytes) -> Token:
    stream = io.BytesIO(identifier)
    _version = stream.read(1)
    _owner, _renewer, _real_user = (_field(stream) for _ in range(3))
    return Token(issued=_number(stream) / 1000, ends=_number(stream) / 1000)


def _field(stream: io.BytesIO) -> bytes:
    return stream.read(_number(stream))


def _number(stream: io.BytesIO) -> int:
    """Read one of Hadoop's variable-length integers that is not negative. Past 127, the first byte gives a length."""
    first = int.from_bytes(stream.read(1), signed=True)
    return first if first >= 0 else int.from_bytes(stream.read(-112 - first))
