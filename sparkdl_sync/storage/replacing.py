"""Decides whether a path may be replaced. Every command asks here before it writes to a path that a user chose.

We delete or replace only what is, by its receipt, as we wrote it, and never an input of the same command.
A run's own records and our hidden folders have no receipts. Their `Output` says how they are recognised.
"""

from __future__ import annotations

import itertools
import os
import posixpath
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from sparkdl_sync.console import NAMES_SHOWN, say, some
from sparkdl_sync.errors import UsageError
from sparkdl_sync.storage import receipts
from sparkdl_sync.storage.filesystem import Content, completed_name
from sparkdl_sync.storage.location import Location
from sparkdl_sync.storage.receipts import Digests, Receipt

# Tells whether we wrote a path, which is given from its output's folder. A folder's path ends in a slash.
OwnPaths = Callable[[str], object]

_HADOOP_CHECKSUM = re.compile(r"\.(.+)\.crc")
_BYTECODE = re.compile(r"(.*/)__pycache__/([^/]+\.pyc)?")
_DEEPEST_SHOWN = 8


@dataclass(frozen=True)
class Output:
    """A kind of output, which may be a file, a folder or either.

    Attributes:
        noun: What messages call it, such as "a dataset".
        is_own_file: Tells whether a file is one, for a kind that has no receipts.
        own_paths: For such a kind, gives the test for a folder's paths, or None if the folder is not one.
        kind: What its receipts call it.
        marker: A name that every folder of this kind holds. Without it, the output is always a file.
        looks_like: Tells whether a file with no receipt seems to be one, as an earlier release's does.
            It may have been edited, so `write` keeps it under another name.
    """

    noun: str
    is_own_file: Callable[[Location], bool] | None = None
    own_paths: Callable[[Location], OwnPaths | None] | None = None
    kind: str = ""
    marker: str | None = None
    looks_like: Callable[[Location], bool] | None = None


class _Entry(NamedTuple):
    path: str  # A folder's ends in a slash.
    is_plain: bool = True  # We never write a symbolic link, a pipe or a device.


def require_replaceable(
    target: Location,
    output: Output,
    *,
    inputs: Iterable[Location] = (),
    overwrite: bool = True,
    overwrite_option: str = "--overwrite, or in Python overwrite=True",
) -> Location:
    """Raise UsageError unless `target` may be written, and give the place to write.

    A symbolic link is followed and kept. An empty file or folder holds nothing to lose, and counts as free.

    Args:
        target: The path that the user chose.
        output: What will be written there.
        inputs: What the same command reads. It is gone through only if `target` exists.
        overwrite: Whether our own earlier output may go.
        overwrite_option: How the user says so. It is suggested only where it would work.
    """
    place = target.resolved()
    info = place.info()
    if info is None:
        return place
    for source in _with_linked(inputs, target):
        if place.contains(source):
            relation = "is" if source.contains(place) else f"holds {source},"
            raise UsageError(f"{target} {relation} an input of this command. Choose another path.")
    if info.is_dir and (output.own_paths or output.marker):
        is_empty = not _entries(place)
        if not is_empty:
            _require_own_folder(target, place, output)
    elif not info.is_dir and (output.is_own_file or output.kind) and _is_plain_file(place):
        is_empty = info.size == 0
        if not is_empty:
            _require_own_file(target, place, output)
    else:
        raise _not_ours(target, output)
    if not is_empty and not overwrite:
        raise UsageError(f"{target} already holds {output.noun}. Choose another path, or add {overwrite_option}.")
    return place


def require_outside(target: Location, source: Location) -> None:
    """Refuse an output that overlaps a source which is read whole, because the next reading would take it in."""
    if source.contains(target) or target.contains(source):
        raise UsageError(f"The output {target} and the source {source} overlap. Write the output elsewhere.")


def hand_on_access(place: Location, made: Location) -> None:
    """Give a finished output the access of what it will replace. Where nothing is replaced, it is private.

    An output is made in a private folder, because Spark and other libraries write with the usual modes.
    """
    if access := made.access():
        made.grant(place.chosen_access() or access.closed())


def put_in_place(made: Location, place: Location, output: Output, digests: Digests | None = None) -> None:
    """Replace whatever is at a place that `require_replaceable` gave."""
    with Receipt(place, output.kind).moving(made, digests or {}):
        hand_on_access(place, made)
        place.remove()
        made.rename(place)


def write(target: Location, output: Output, content: Content, *, private: bool = False) -> None:
    """Write a file where there is none, or in place of an unchanged one of ours."""
    place = require_replaceable(target, output)
    place.parent.require_writable()
    receipt = Receipt(place, output.kind)
    if output.looks_like and (info := place.info()) and info.size and not receipt.read():
        stem, extension = posixpath.splitext(place.name)
        names = (place.parent / f"{stem}-earlier-{number}{extension}" for number in itertools.count(1))
        kept = next(name for name in names if not name.exists())
        kept.write(place.read(), private=private)
        say(f"Kept the earlier {place.name} as {kept}, because nothing shows whether it was edited.")
    receipt.write_with(content, private=private)


def write_unless_refused(target: Location, output: Output, content: bytes, advice: str = "") -> None:
    """Write a file that comes at the end of long work, which is not to fail because a user's file is in the way."""
    try:
        write(target, output, content)
    except UsageError as refusal:
        say(f"Left a file alone. {refusal}\n{advice}".strip())


def remove_own(folder: Location, own: OwnPaths) -> None:
    """Delete what we wrote in a folder, and leave the rest. Hidden names go last, because they vouch for others."""
    strangers = list(_strangers(folder, own))

    def remove_within(inner: str) -> None:
        for entry in sorted(_entries(folder, inner), reverse=True):
            if entry.path in strangers:
                continue
            if entry.path.endswith("/") and any(path.startswith(entry.path) for path in strangers):
                remove_within(entry.path)
            else:
                _within(folder, entry.path).remove()

    remove_within("")


def own_bytes(folder: Location, own: OwnPaths, inner: str = "") -> int:
    """Count the bytes that `remove_own` would free."""
    sizes = {inner + info.name: info.size for info in _within(folder, inner).list()}
    ours = [
        entry.path
        for entry in _entries(folder, inner)
        if entry.is_plain and (own(entry.path) or own(_served_path(entry.path)))
    ]
    return sum(own_bytes(folder, own, path) if path.endswith("/") else sizes.get(path, 0) for path in ours)


def discard(folder: Location, own: OwnPaths) -> None:
    """Delete what we wrote in a folder, and the folder too if that leaves it empty."""
    remove_own(folder, own)
    if not _entries(folder):
        folder.remove()


def head(file: Location, size: int) -> bytes:
    """Read the first bytes of a file, by which most formats are recognised."""
    with file.open() as stream:
        return stream.read(size)


def json_with(*keys: str) -> Callable[[Location], bool]:
    """Give a test for one of our JSON files, which has a format version and these keys."""

    def is_own(file: Location) -> bool:
        try:
            return file.read_json().keys() >= {"format_version", *keys}
        except UsageError:
            return False

    return is_own


def _require_own_file(target: Location, place: Location, output: Output) -> None:
    receipt = Receipt(place, output.kind)
    looks_like = output.is_own_file or output.looks_like
    if output.kind and receipt.read():
        if receipt.changed():
            raise _edited(target, place, "It")
    elif looks_like is None:
        raise _not_ours(target, output, earlier=place)
    elif not looks_like(place):
        raise _not_ours(target, output)


def _require_own_folder(target: Location, place: Location, output: Output) -> None:
    receipt = Receipt(place, output.kind)
    own = output.own_paths(place) if output.own_paths else _listed_in(receipt)
    if own is None:
        held = _named(target, [entry.path for entry in _entries(target)])
        may_be_earlier = output.marker and (place / output.marker).exists()
        raise _not_ours(target, output, f"holds {held}, and ", place if may_be_earlier else None)
    if strangers := list(_strangers(target, own)):
        raise UsageError(
            f"Replacing {target} would also delete {_named(target, strangers)}, which sparkdl-sync did not write. "
            f"Move {'that' if len(strangers) == 1 else 'those'} out first, or choose another path."
        )
    if output.kind and (edited := receipt.changed()):
        raise _edited(target, place, f"Its {some(edited)}")


def _listed_in(receipt: Receipt) -> OwnPaths | None:
    files = {entry.path for entry in receipt.read()}
    folders = {name[: end + 1] for name in files for end, letter in enumerate(name) if letter == "/"}

    def is_own(path: str) -> bool:
        cache = _BYTECODE.fullmatch(path)  # Python leaves these beside an MLflow model's code.
        is_note = path == receipts.NAME or path.startswith(f"{receipts.READERS}/")
        return path in files or is_note or (cache[1] if cache else path) in folders

    return is_own if files else None


def _not_ours(target: Location, output: Output, holding: str = "", earlier: Location | None = None) -> UsageError:
    """Make the refusal. `earlier` is the place, if an earlier release may have written it."""
    if earlier is None:
        return UsageError(
            f"{target} {holding}is not {output.noun} that sparkdl-sync wrote, so it is never replaced. "
            "Move it away, or choose another path."
        )
    return UsageError(
        f"{target} {holding}is not {output.noun} that sparkdl-sync wrote with a receipt, so it is never replaced. "
        f"Choose another path. If an earlier release wrote it, and you need nothing in it: {_deletion(earlier)}"
    )


def _edited(target: Location, place: Location, what: str) -> UsageError:
    return UsageError(
        f"{target} is not as sparkdl-sync wrote it, so it is never replaced. {what} changed afterwards. "
        f"Move it away, or choose another path. If you need nothing in it: {_deletion(place)}"
    )


def _deletion(place: Location) -> str:
    """Give the command that deletes a path."""
    program = "rm" if place.is_local else "hadoop fs -rm"
    uri = re.sub("^s3:", "s3a:", str(place))
    return f"{program}{' -r' if place.is_dir() else ''} {shlex.quote(uri)}"


def _strangers(folder: Location, own: OwnPaths, inner: str = "") -> Iterator[str]:
    """Give the paths that we did not write. It takes one listing for each folder of ours, and none for others."""
    for entry in _entries(folder, inner):
        if not entry.is_plain or not (own(entry.path) or own(_served_path(entry.path))):
            yield entry.path
        elif entry.path.endswith("/"):
            yield from _strangers(folder, own, entry.path)


def _served_path(path: str) -> str:
    """Give the file that an unfinished write or Hadoop's checksum belongs to, and any other path as it is."""
    folder, name = posixpath.split(path)
    checksum = _HADOOP_CHECKSUM.fullmatch(name)
    return posixpath.join(folder, checksum[1] if checksum else completed_name(name))


def _entries(folder: Location, inner: str = "") -> list[_Entry]:
    """List a folder within `folder`. Location.list would follow local links, and leave out pipes."""
    place = _within(folder, inner)
    if not place.is_local:
        return [_Entry(inner + info.name + ("/" if info.is_dir else "")) for info in place.list()]
    if not place.is_dir():
        return []
    entries = []
    with os.scandir(place.path) as found:
        for entry in found:
            if entry.is_dir(follow_symlinks=False):
                entries.append(_Entry(f"{inner}{entry.name}/"))
            else:
                entries.append(_Entry(inner + entry.name, entry.is_file(follow_symlinks=False)))
    return sorted(entries)


def _within(folder: Location, path: str) -> Location:
    return folder / path.rstrip("/") if path else folder


def _is_plain_file(place: Location) -> bool:
    return not place.is_local or os.path.isfile(place.path)


def _with_linked(inputs: Iterable[Location], target: Location) -> Iterator[Location]:
    """Give each input, and the symbolic links directly in it, as when a source's splits are links.

    The link by which the user names the output is no input.
    """
    for source in inputs:
        yield source
        if source.is_local and os.access(source.path, os.R_OK):
            links = (source / entry.path for entry in _entries(source) if not entry.is_plain)
            yield from (link for link in links if link != target)


def _named(folder: Location, paths: list[str]) -> str:
    """Name some paths for a message. A folder that holds only one thing is named by that thing."""

    def innermost(path: str) -> str:
        for _ in range(_DEEPEST_SHOWN):
            try:
                inside = _entries(folder, path) if path.endswith("/") else []
            except PermissionError:
                break
            if len(inside) != 1:
                break
            path = inside[0].path
        return path

    return some([*map(innermost, paths[:NAMES_SHOWN]), *paths[NAMES_SHOWN:]])
