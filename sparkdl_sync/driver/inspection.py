"""Describes a dataset, and verifies its files."""

from __future__ import annotations

import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from sparkdl_sync.columns.image import ImageColumn
from sparkdl_sync.columns.schema import names_of
from sparkdl_sync.console import Progress, count, some
from sparkdl_sync.dataset.manifest import SKIPPED, Manifest, require_files
from sparkdl_sync.errors import UsageError
from sparkdl_sync.storage import Location

_SKIPPED_SHOWN = 10


def describe(dataset: Location, manifest: Manifest) -> dict[str, Any]:
    """Give the facts that `inspect --json` prints."""
    lines = (dataset / SKIPPED).read().splitlines() if manifest.skipped and (dataset / SKIPPED).exists() else []
    image = manifest.schema.image or ImageColumn(**names_of("image", "image", 0))
    # Splits may share a file, which then counts once.
    file_sizes = {
        manifest.folder(dataset, name) / file.name: file.size
        for name, split in manifest.splits.items()
        for file in split.files
    }
    return {
        "splits": {name: {"rows": split.rows} for name, split in manifest.splits.items()},
        "classes": list(manifest.classes),
        "skipped": manifest.skipped,
        "class_names": list(manifest.class_names or manifest.classes),
        "class_rows": {name: list(split.class_rows) for name, split in manifest.splits.items()},
        "first_skipped": list(map(json.loads, itertools.islice(lines, _SKIPPED_SHOWN))),
        "duplicates": manifest.duplicates,
        "shorter_side": dict(zip(("least", "median", "most"), image.sides, strict=True)),
        "bytes": sum(file_sizes.values()),
        "source": manifest.source,
        **image.model_dump(include={"exif_orientation", "max_side"}),
        "version": manifest.version,
        "fingerprint": manifest.fingerprint,
        "format_version": manifest.format_version,
    }


def verify(dataset: Location, manifest: Manifest) -> int:
    """Compare every file with its checksum, and give their number."""
    if manifest.foreign:
        raise UsageError(f"{dataset} has no checksums, because `sparkdl-sync prepare` did not write it.")
    require_files(dataset, manifest)
    files = [(dataset / name / file.name, file) for name, split in manifest.splits.items() for file in split.files]
    damaged = []
    done = 0
    with ThreadPoolExecutor(4) as pool, Progress("Verifying", sum(f.size for _, f in files) // 10**6, "MB") as progress:
        for (place, file), sha256 in zip(files, pool.map(lambda pair: pair[0].sha256(), files), strict=True):
            if sha256 != file.sha256:
                damaged.append(str(place))
            done += file.size
            progress.update(done // 10**6)
    if damaged:
        raise UsageError(
            f"The checksum is wrong for {count(len(damaged), 'file')}: {some(damaged)}. "
            "Copy or prepare the dataset again."
        )
    return len(files)
