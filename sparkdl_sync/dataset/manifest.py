"""_manifest.json: a dataset's splits, files, row groups, classes and fingerprint."""

from __future__ import annotations

from pydantic import BaseModel, ConfigDict, ValidationError

from sparkdl_sync.dataset.typed import Label, Typed
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats.migrations.versions import read_versioned
from sparkdl_sync.storage import Location

FORMAT_VERSION = 1
# Only a dataset with typed columns has this version, so that earlier releases still open the others.
TYPED_VERSION = 2
MANIFEST = "_manifest.json"
SKIPPED = "_skipped.jsonl"
DUPLICATES = "_duplicates.jsonl"


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class RowGroup(_Record):
    """The part of a file that is read at once."""

    rows: int
    bytes: int
    # Only in a foreign dataset, where a split may have some of a file's row groups and some of their rows:
    # its number in the file, and one bit for each stored row, in base 64.
    number: int | None = None
    taken: str | None = None


class DataFile(_Record):
    """One Parquet file, and what shows that it has not changed."""

    name: str
    size: int
    sha256: str | None = None
    rows_digest: str | None = None  # The file's footer holds it too. The first release wrote none.
    row_groups: tuple[RowGroup, ...]
    # These two are never stored. The driver fills them in when it opens a dataset.
    stamp: float | None = None  # the time of its last change
    uri: str | None = None  # where it lies, if its name does not say


class Split(_Record):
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


class Foreign(_Record):
    """How to read Parquet that we did not write. Its files are named from the dataset's root."""

    image_column: str
    label_column: str
    labels: dict[str, int]
    clumping: float


class Table(_Record):
    """Rows of numbers in place of images. `features` and `label` hold arrays of float32 and float64, as bytes."""

    features: tuple[str, ...]  # the columns that were joined, end to end
    width: int
    label: str
    label_width: int
    label_range: tuple[float, float]
    whole_labels: bool

    def described_label(self) -> Label:
        """Describe a label of numbers as a typed dataset would."""
        shape = (self.label_width,) if self.label_width > 1 else ()
        return Label(column=self.label, kind="numbers", shape=shape, is_whole=self.whole_labels, range=self.label_range)


class Manifest(_Record):
    """All that is known of a dataset without reading its rows."""

    format_version: int = FORMAT_VERSION
    fingerprint: str
    former_fingerprint: str | None = None  # of a foreign dataset, as the first release's runs recorded it
    seed: int
    classes: tuple[str, ...]
    typical_side: int  # the median of the training images' shorter sides, in pixels
    side_range: tuple[int, int]  # the least and the greatest of those
    skipped: int
    duplicates: int = 0  # validation images that are also training images
    class_names: tuple[str, ...] | None = None  # for people, where the classes are ids
    source: str = ""  # its layout, in words
    exif_orientation: bool = True
    max_side: int | None = None
    foreign: Foreign | None = None
    table: Table | None = None
    typed: Typed | None = None
    splits: dict[str, Split]

    @property
    def unit(self) -> str:
        """What the samples are called."""
        return "row" if self.table or (self.typed and not self.typed.is_one_image) else "image"

    @property
    def is_columnar(self) -> bool:
        """Whether its rows are read as Arrow arrays."""
        return bool(self.table or self.typed)

    @property
    def has_images(self) -> bool:
        """Whether its rows hold any images."""
        return self.typed.has_images if self.typed else self.table is None

    def folder(self, dataset: Location, split: str) -> Location:
        """Give the folder that a split's files are named from."""
        return dataset if self.foreign else dataset / split

    def write(self, dataset: Location) -> None:
        """Write the manifest, which makes the folder a dataset."""
        (dataset / MANIFEST).write(self.model_dump_json(exclude_none=True).encode() + b"\n")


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
        return Manifest.model_validate(read_versioned(dataset / MANIFEST, TYPED_VERSION))
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"]))
        raise UsageError(f"{dataset / MANIFEST} is damaged at '{field}'. Prepare the dataset again.") from None


def require_files(dataset: Location, manifest: Manifest) -> None:
    """Check, with one listing a split, that every file is there at its full size."""
    if manifest.foreign:
        return
    for name, split in manifest.splits.items():
        sizes = {entry.name: entry.size for entry in (dataset / name).list()}
        for file in split.files:
            if sizes.get(file.name) != file.size:
                fault = f"has {sizes[file.name]:,} bytes, not {file.size:,}" if file.name in sizes else "is missing"
                raise UsageError(f"{dataset / name / file.name} {fault}. Copy or prepare the dataset again.")
