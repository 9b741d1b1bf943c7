"""_manifest.json: a dataset's splits, files, row groups, classes and fingerprint."""

from __future__ import annotations

import functools
import json

from pydantic import TypeAdapter, ValidationError
from pydantic.dataclasses import dataclass

from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.dataset.holdout import Holdout
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats.migrations import manifests
from sparkdl_sync.record import Record
from sparkdl_sync.storage import Location

MANIFEST = "_manifest.json"
SKIPPED = "_skipped.jsonl"
DUPLICATES = "_duplicates.jsonl"
VERSIONS = "_versions"
# The files that only earlier versions have.
RETIRED = "_retired"


class RowGroup(Record):
    """The part of a file that is read at once."""

    rows: int
    bytes: int
    # Only in a foreign dataset, where a split may have some of a file's row groups and some of their rows:
    # its number in the file, and one bit for each stored row, in base 64.
    number: int | None = None
    taken: str | None = None


class DataFile(Record):
    """One Parquet file, and what shows that it has not changed."""

    name: str
    size: int
    sha256: str | None = None
    rows_digest: str | None = None  # The file's footer holds it too.
    row_groups: tuple[RowGroup, ...]
    # These two are never stored. The driver fills them in when it opens a dataset.
    stamp: float | None = None  # the time of its last change
    uri: str | None = None  # where it lies, if its name does not say


class Split(Record):
    """The rows that train, validate or test. `class_rows` counts them by class."""

    rows: int
    class_rows: tuple[int, ...]
    files: tuple[DataFile, ...]

    @property
    def group_rows(self) -> list[int]:
        """The number of rows in each row group, over all the files."""
        return [group.rows for file in self.files for group in file.row_groups]

    @property
    def group_bytes(self) -> list[int]:
        """The size of each row group, over all the files."""
        return [group.bytes for file in self.files for group in file.row_groups]


class Foreign(Record):
    """How to read Parquet that we did not write. Its files are named from the dataset's root."""

    image_column: str
    label_column: str
    labels: dict[str, int]
    clumping: float


class Segment(Record):
    """Rows that were written at one time. In each split, a segment's files follow those of the segments before it."""

    fingerprint: str
    files: dict[str, int]  # how many each split has of it


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """All that is known of a dataset without reading its rows."""

    format_version: int = manifests.VERSION  # of its files too. A manifest that was migrated keeps its own.
    fingerprint: str
    former_fingerprint: str | None = None  # another by which a run may know it
    seed: int
    schema: Schema
    class_names: tuple[str, ...] | None = None  # for people, where the classes are ids
    skipped: int = 0
    duplicates: int = 0  # validation images that are also training images
    source: str = ""  # its layout, in words
    group: str | None = None  # the column whose rows were kept together when some were held out
    foreign: Foreign | None = None
    splits: dict[str, Split]
    segments: tuple[Segment, ...] = ()
    version: int = 1  # Each update adds one.
    holdout: Holdout | None = None  # None where rows were held out one by one

    def __post_init__(self) -> None:
        if not self.segments:
            whole = Segment(fingerprint=self.fingerprint, files={name: len(s.files) for name, s in self.splits.items()})
            object.__setattr__(self, "segments", (whole,))

    @property
    def classes(self) -> tuple[str, ...]:
        return self.schema.classes

    def folder(self, dataset: Location, split: str) -> Location:
        """Give the folder that a split's files are named from."""
        return dataset if self.foreign else dataset / split

    @property
    def empty_classes(self) -> tuple[str, ...]:
        """Those that no split has a row of."""
        rows = zip(*(split.class_rows for split in self.splits.values()), strict=False)
        return tuple(name for name, counts in zip(self.classes, rows, strict=False) if not any(counts))

    def own_folder(self, dataset: Location) -> Location:
        """Give the folder of what belongs to this version alone."""
        return dataset / VERSIONS / str(self.version)

    def encoding_root(self, dataset: Location) -> Location:
        """Give the folder that has this version's vocabularies and tokenizers."""
        return dataset if self.version == 1 else self.own_folder(dataset)

    def write(self, dataset: Location) -> None:
        """Write the manifest, which makes the folder a dataset."""
        content = _json().dump_python(self, mode="json", exclude_none=True) | {"classes": self.classes}
        (dataset / MANIFEST).write(json.dumps(content, ensure_ascii=False, separators=(",", ":")).encode() + b"\n")


@functools.cache
def _json() -> TypeAdapter[Manifest]:
    return TypeAdapter(Manifest)


def is_dataset(location: Location) -> bool:
    """Tell whether a folder has a manifest."""
    return (location / MANIFEST).exists()


def read_manifest(dataset: Location) -> Manifest:
    """Read a prepared dataset's manifest, or say what the path is instead."""
    if not is_dataset(dataset):
        if not dataset.exists():
            raise UsageError(f"There is no dataset at {dataset}.{dataset.suggestion()}")
        if is_dataset(dataset.parent):
            raise UsageError(f"{dataset} is part of a dataset. Give the whole: {dataset.parent}")
        raise UsageError(
            f"{dataset} is not a prepared dataset: it has no {MANIFEST}. "
            f"Make one with: sparkdl-sync prepare {dataset} DATASET"
        )
    try:
        return _json().validate_python(manifests.read(dataset / MANIFEST))
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"]))
        raise UsageError(f"{dataset / MANIFEST} is damaged at '{field}'. Prepare the dataset again.") from None


def require_files(dataset: Location, manifest: Manifest) -> None:
    """Check, by listings alone, that every file is there at its full size."""
    if manifest.foreign:
        return
    for name, split in manifest.splits.items():
        sizes = {entry.name: entry.size for entry in (dataset / name).list()}
        if not all(file.name in sizes for file in split.files):
            sizes |= {entry.name: entry.size for entry in (dataset / RETIRED / name).list()}
        for file in split.files:
            if sizes.get(file.name) != file.size:
                fault = f"has {sizes[file.name]:,} bytes, not {file.size:,}" if file.name in sizes else "is missing"
                raise UsageError(f"{dataset / name / file.name} {fault}. Copy or prepare the dataset again.")
