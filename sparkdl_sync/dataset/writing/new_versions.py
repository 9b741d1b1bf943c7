"""Commits a dataset's next version. Writing `_manifest.json` is the one step that changes what its readers see.

Petastorm is told to pass over the new files before they arrive, and over the old ones before they go. So it too reads
one whole version at every moment. Whatever a killed update leaves, `tidy` clears away or finishes.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import pyarrow.parquet as pq

from sparkdl_sync.columns import arrays
from sparkdl_sync.columns.schema import LABEL, Schema
from sparkdl_sync.console import count, say, some
from sparkdl_sync.dataset import versions
from sparkdl_sync.dataset.manifest import MANIFEST, RETIRED, VERSIONS, DataFile, Manifest, Segment, Split, require_files
from sparkdl_sync.dataset.petastorm_metadata import common_metadata
from sparkdl_sync.dataset.writing.staging import DATASET, DATASET_PATH
from sparkdl_sync.errors import UsageError
from sparkdl_sync.storage import Location, receipts

# An addition is cut into so many row groups, which an epoch's order then scatters among the old ones.
MIXED_ROW_GROUPS = 64
_FILE_NAME = re.compile(r"part-(v(?P<version>\d+)-)?\d+\.parquet")
_NO_ROWS = Split(rows=0, class_rows=(), files=())


@dataclass(frozen=True)
class Change:
    """What an update has written in its stage, and which files those replace."""

    manifest: Manifest  # the old one, with the new schema
    written: Mapping[str, Split]
    retired: Collection[tuple[str, str]]  # each a split and a file's name
    added: int
    removed: int
    own_files: Mapping[str, bytes] = field(default_factory=dict)  # by their paths in the version's own folder


def file_prefix(old: Manifest) -> str:
    """Give the start of the names of the next version's files."""
    return f"part-v{old.version + 1}-"


def require_most_kept(old: Manifest, removed: int, added: int) -> None:
    """Refuse a source that is most likely the wrong one, or only the latest part of the right one."""
    rows = sum(split.rows for split in old.splits.values())
    if 2 * (removed - added) > rows or removed == rows:
        raise UsageError(
            f"The update would remove {removed:,} of the dataset's {rows:,} rows, which the source lacks. Give the "
            "whole source, or a DataFrame of only the new rows. If the rows are meant to go, use --overwrite."
        )


def commit(dataset: Location, old: Manifest, change: Change, staged: Location, check: Callable[[], None]) -> Manifest:
    """Bring the staged files in. `check` raises if another writer has taken over."""
    new = _successor(dataset, old, change)
    for name, split in change.written.items():
        check()
        before = old.splits.get(name, _NO_ROWS)
        arriving = [file.name for file in split.files]
        (dataset / name / "_common_metadata").write(common_metadata(before, old.schema, arriving))
        for file in split.files:
            (staged / name / file.name).rename(dataset / name / file.name)
    for path, content in change.own_files.items():
        (new.own_folder(dataset) / path).write(content)
    require_files(dataset, new)
    new.write(new.own_folder(dataset))
    check()
    new.write(dataset)
    tidy(dataset, new)
    rows = ", ".join(f"{split.rows:,} {name}" for name, split in new.splits.items())
    classes = [name for name in new.classes if name not in old.classes]
    more = f" New classes: {some(classes)}." if classes else ""
    if emptied := [name for name in new.empty_classes if name not in old.empty_classes]:
        more += f" Classes that keep their numbers and now have no rows: {some(emptied)}."
    changed = f"adds {count(change.added, 'row')} and removes {change.removed:,}"
    say(f"Version {new.version} of {dataset} {changed}: {rows}.{more}")
    return new


def tidy(dataset: Location, manifest: Manifest) -> None:
    """Leave in the dataset's folders what its manifest says. Where that is so already, nothing is written."""
    if not (manifest.own_folder(dataset) / MANIFEST).exists():
        (manifest.own_folder(dataset) / MANIFEST).write((dataset / MANIFEST).read())
    (dataset / VERSIONS / str(manifest.version + 1)).remove()
    for name, split in manifest.splits.items():
        _tidy_split(dataset, name, split, manifest)
    receipt = receipts.Receipt(dataset, DATASET.kind)
    if not receipt.lists(DATASET_PATH.fullmatch):
        receipt.record(DATASET_PATH.fullmatch, _digests(dataset, manifest))


def _tidy_split(dataset: Location, name: str, split: Split, manifest: Manifest) -> None:
    folder = dataset / name
    wanted = {file.name for file in split.files}
    others = [
        match for entry in folder.list() if entry.name not in wanted and (match := _FILE_NAME.fullmatch(entry.name))
    ]
    metadata = folder / "_common_metadata"
    if others:
        metadata.write(common_metadata(split, manifest.schema, [other.string for other in others]))
    for other in others:
        if int(other["version"] or 1) > manifest.version:
            (folder / other.string).remove()
        else:
            (dataset / RETIRED / name).make_folder()
            (folder / other.string).rename(dataset / RETIRED / name / other.string)
    content = common_metadata(split, manifest.schema)
    if (others or manifest.version > 1) and not (metadata.exists() and metadata.read() == content):
        metadata.write(content)
        (folder / "_metadata").remove()  # Petastorm's own writer leaves one, which its reader would prefer.


def _digests(dataset: Location, newest: Manifest) -> receipts.Digests:
    files = {
        f"{name}/{file.name}": file.sha256
        for manifest in (newest, *versions.kept(dataset))
        for name, split in manifest.splits.items()
        for file in split.files
    }
    return files | {f"{RETIRED}/{path}": digest for path, digest in files.items()}


def _successor(dataset: Location, old: Manifest, change: Change) -> Manifest:
    schema = change.manifest.schema
    splits = {}
    for name in dict.fromkeys([*old.splits, *change.written]):
        before = old.splits.get(name, _NO_ROWS)
        written = change.written.get(name, _NO_ROWS)
        gone = [file for file in before.files if (name, file.name) in change.retired]
        by_class = Counter(dict(enumerate(before.class_rows))) + Counter(dict(enumerate(written.class_rows)))
        by_class -= _class_rows(dataset / name, gone, schema)
        files = (*(file for file in before.files if file not in gone), *written.files)
        if not files and name != "test":
            raise UsageError(f"The update would leave {dataset} with no {name} rows. Give the whole source.")
        rows = sum(group.rows for file in files for group in file.row_groups)
        splits[name] = Split(rows=rows, class_rows=tuple(by_class[n] for n in range(len(schema.classes))), files=files)
    content = {name: [file.rows_digest for file in split.files] for name, split in splits.items()}
    fingerprint = hashlib.sha256(json.dumps([old.fingerprint, content]).encode()).hexdigest()
    added = Segment(fingerprint=fingerprint, files={name: len(split.files) for name, split in change.written.items()})
    segments = (*_kept_segments(old, change.retired), added)
    new = replace(change.manifest, fingerprint=fingerprint, splits=splits, segments=segments, version=old.version + 1)
    return _without_last_classes(new) if old.classes[-1:] != old.empty_classes[-1:] else new


def _without_last_classes(manifest: Manifest) -> Manifest:
    """Drop the classes at the end that have lost their rows, as a mended typo has. No other class gets a new number."""
    kept = len(manifest.classes)
    while kept > 2 and manifest.classes[kept - 1] in manifest.empty_classes:
        kept -= 1
    if kept == len(manifest.classes) or manifest.schema.label is None:
        return manifest
    return replace(
        manifest,
        schema=manifest.schema.changed(label=manifest.schema.label.changed(classes=tuple(manifest.classes[:kept]))),
        class_names=manifest.class_names and manifest.class_names[:kept],
        splits={name: split.changed(class_rows=split.class_rows[:kept]) for name, split in manifest.splits.items()},
    )


def _kept_segments(old: Manifest, retired: Collection[tuple[str, str]]) -> list[Segment]:
    remaining = {name: iter(split.files) for name, split in old.splits.items()}

    def kept(name: str, files: int) -> int:
        return sum((name, next(remaining[name]).name) not in retired for _ in range(files))

    return [each.changed(files={name: kept(name, n) for name, n in each.files.items()}) for each in old.segments]


def _class_rows(folder: Location, files: Sequence[DataFile], schema: Schema) -> Counter[int]:
    counts: Counter[int] = Counter()
    for file in files if schema.classes else ():
        with (folder / file.name).open() as stream:
            labels = pq.ParquetFile(stream).read([LABEL])[LABEL].combine_chunks()
        counts.update((labels.flatten() if arrays.is_list(labels.type) else labels).to_pylist())
    return counts
