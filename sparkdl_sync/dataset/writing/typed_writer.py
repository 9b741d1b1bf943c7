"""What an executor does with rows of typed columns: writes them as the files of a dataset."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sparkdl_sync.dataset.typed import LABEL, Typed
from sparkdl_sync.dataset.writing.table_writer import by_file, write_file
from sparkdl_sync.errors import UsageError
from sparkdl_sync.images.decode import Picture, UnreadableImageError
from sparkdl_sync.sources.image_cells import read_cell
from sparkdl_sync.sources.index.file import Unreadable
from sparkdl_sync.storage import Location


def write_files(
    dataset: Location, typed: Typed, classes: Sequence[str], batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """Write rows that are sorted by `file`, and yield each file's description.

    A row has its `file`, its hash `order`, and then the columns of the dataset's schema, with classes still by name.
    """
    schema = typed.arrow_schema()
    images = {feature.stored: feature.column for feature in typed.features if feature.kind == "image"}
    for path, rows in by_file(batches):
        digest = hashlib.sha256(rows["order"].to_numpy().tobytes())
        columns = []
        for field, chunks in zip(schema, rows.columns[2:], strict=True):
            if field.name in images:
                content = [checked_image(cell, images[field.name]) for cell in chunks.to_pylist()]
                digest.update(b"".join(hashlib.sha256(image).digest() for image in content))
                columns.append(pa.array(content, field.type))
            elif field.name == LABEL and typed.label and typed.label.kind != "numbers":
                columns.append(_class_indices(chunks.combine_chunks(), classes))
            else:
                columns.append(chunks.combine_chunks().cast(field.type))
        sizes = sum(map(_row_bytes, columns), np.zeros(len(rows), np.int64))
        yield write_file(dataset, path, pa.table(columns, schema=schema), digest.hexdigest(), sizes.tolist())


def checked_image(cell: Any, column: str) -> bytes:
    """Give a cell's encoded image. One that cannot be decoded is refused now, and not in some later step."""
    content = read_cell(cell)
    try:
        if content is None or isinstance(content, Unreadable):
            raise UnreadableImageError(content.reason if content else "it is null")
        Picture(content).check()
    except UnreadableImageError as error:
        which = f"The image {cell}" if isinstance(cell, str) else "An image"
        raise UsageError(f"{which} in the column {column} cannot be read: {error}. Leave its row out.") from None
    return bytes(content)


def sides(column: str, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Measure the shorter side of each image in the batches' only column."""
    for batch in batches:
        pictures = [Picture(checked_image(cell, column)) for cell in batch.column(0).to_pylist()]
        shorter = pa.array([min(picture.height, picture.width) for picture in pictures], pa.int32())
        yield pa.RecordBatch.from_pydict({"side": shorter})


def _class_indices(names: pa.Array, classes: Sequence[str]) -> pa.Array:
    if pa.types.is_string(names.type) or pa.types.is_large_string(names.type):
        return pc.index_in(names, pa.array(classes, names.type)).cast(pa.int64())
    offsets = np.concatenate([[0], np.cumsum(pc.list_value_length(names).to_numpy())])
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), _class_indices(names.flatten(), classes))


def _row_bytes(column: pa.Array) -> NDArray[np.int64]:
    """Estimate each row's size from its values alone, so that row groups end at the same rows on every cluster."""
    if pa.types.is_list(column.type):
        return np.asarray(pc.list_value_length(column).fill_null(0), np.int64) * 8 + 4
    if pa.types.is_string(column.type) or pa.types.is_binary(column.type):
        return np.asarray(pc.binary_length(column).fill_null(0), np.int64) + 4
    return np.full(len(column), 8, np.int64)
