"""Scores a source of image files. The executors write the results, and the driver holds only the files' names."""

from __future__ import annotations

import functools
import tempfile
import uuid
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from sparkdl_sync.columns.column import Cells
from sparkdl_sync.driver.prediction_output import Counts, as_csv, batches_in, schema_for_files
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats.model_card import Exported, ModelCard
from sparkdl_sync.sources import layouts
from sparkdl_sync.sources.index.file import File, Unreadable, read_files
from sparkdl_sync.sources.layouts import given
from sparkdl_sync.storage import Location, locate
from sparkdl_sync.text import storable

if TYPE_CHECKING:
    from sparkdl_sync.cluster.spark.executors import Executors
    from sparkdl_sync.serving.large_models import InStorage

_FILES_IN_A_TASK = 2048
# Several of the model's batches, so that a GPU has one while the next is decoded.
_FILES_AT_ONCE = 256


def write_for_files(
    executors: Executors, source: Location, model: Exported | InStorage, out: Location, *, is_csv: bool
) -> Counts:
    """Write a row for each image, by path. Embeddings in Parquet make a folder, and all else one file."""
    work = out.parent
    tree = given.list_source(source, work, executors.map)
    layouts.open_archives(tree)
    images = sorted(tree.images())
    if not images:
        raise UsageError(f"{source} has no images. Give images, a folder or an archive of them, or Parquet.")
    is_folder = model.card.embedding is not None and not is_csv
    size = min(max(64, len(images) // 16), _FILES_IN_A_TASK)
    starts = range(0, len(images), size)
    job = uuid.uuid4()
    parts = [(out if is_folder else work / "scored") / f"part-{n:07d}-{job}-c000.parquet" for n in range(len(starts))]
    shares = [(part, images[start : start + size]) for part, start in zip(parts, starts, strict=True)]
    write = functools.partial(_write_part, model, tree.root)
    counts = executors.map("Scoring", "images", write, shares, lambda share: len(share[1]))
    if not is_folder:
        schema = schema_for_files(is_embedding=model.card.embedding is not None)
        executors.map("Writing", "files", functools.partial(_join, parts, schema, is_csv=is_csv), [out], lambda _: 1)
    return Counts.total(counts)


def _write_part(model: Exported | InStorage, root: Location, share: tuple[Location, Sequence[File]]) -> Counts:
    """Score one task's share of the images, and write its rows."""
    part, files = share
    rows = [row for _, row in sorted(_scored(model, root, files), key=lambda numbered: numbered[0])]
    schema = schema_for_files(is_embedding=model.card.embedding is not None)
    buffer = pa.BufferOutputStream()
    pq.write_table(pa.table(list(map(list, zip(*rows, strict=True))), schema=schema), buffer)
    part.write(buffer.getvalue().to_pybytes())
    return Counts.of([pa.array([row[-1] for row in rows], pa.string())])


def _scored(model: Exported | InStorage, root: Location, files: Sequence[File]) -> Iterator[tuple[int, list[Any]]]:
    """Yield each file's index and its row."""
    from sparkdl_sync.cluster.spark.scoring import task_processor
    from sparkdl_sync.serving.predictor import predictor

    contents = read_files(files, root)
    read: deque[tuple[int, str | None]] = deque()  # each file's index, and why it could not be read

    def batches() -> Iterator[Cells]:
        while some := dict(islice(contents, _FILES_AT_ONCE)):
            read.extend((index, own.reason if isinstance(own, Unreadable) else None) for index, own in some.items())
            images = [None if isinstance(own, Unreadable) else own for own in some.values()]
            yield {model.card.inputs.sources[0]: pa.array(images, pa.large_binary())}

    for results in predictor(model, *task_processor()).predict(batches()):
        for result in results.to_pylist():
            index, reason = read.popleft()
            error = reason or result["error"]
            yield index, [storable(files[index].path), *_cells(model.card, result), error and storable(error)]


def _cells(card: ModelCard, result: dict[str, Any]) -> list[Any]:
    """Give a file's embedding; or its prediction, with commas between several, and the top probability."""
    values = result["values"]
    if card.embedding:
        return [values]
    if values is None:
        return [None, None]
    classes = card.outputs.classes
    if not classes:
        return [",".join(map(str, values)), None]
    if card.outputs.are_flags:
        return [
            ",".join(name for name, value in zip(classes, values, strict=True) if value > 0.5),
            max(values),
        ]
    chosen = card.outputs.choices(values)
    return [classes[chosen], values[chosen]]


def _join(parts: Sequence[Location], schema: pa.Schema, out: Location, *, is_csv: bool) -> None:
    """Make one file of the parts, holding little of them at a time."""
    if is_csv:
        out.write(as_csv(schema, batches_in(parts)))
        return
    with tempfile.NamedTemporaryFile() as file:
        with pq.ParquetWriter(file.name, schema) as writer:
            for batch in batches_in(parts):
                writer.write_batch(batch)
        out.write(locate(file.name).chunks())
