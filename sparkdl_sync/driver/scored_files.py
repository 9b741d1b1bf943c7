"""Scores a source of image files. The executors write the results, and the driver holds only the files' names."""

from __future__ import annotations

import functools
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from sparkdl_sync.dataset.typed import PROBLEM
from sparkdl_sync.driver.prediction_output import as_csv, schema_for_files
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats import model_card
from sparkdl_sync.formats.model_card import Exported
from sparkdl_sync.serving import predictions
from sparkdl_sync.sources import layouts
from sparkdl_sync.sources.index.file import File, Unreadable, read_files
from sparkdl_sync.sources.index.tree import Tree
from sparkdl_sync.sources.layouts import given
from sparkdl_sync.storage import Location
from sparkdl_sync.tasks.card_columns import only_image
from sparkdl_sync.text import storable

if TYPE_CHECKING:
    from sparkdl_sync.cluster.spark.executors import Executors
    from sparkdl_sync.serving.large_models import InStorage

_FILES_IN_A_TASK = 2048
# Several of the model's batches, so that a GPU has one while the next is decoded.
_FILES_AT_ONCE = 256
_CHUNK_BYTES = 2**23


class Counts(NamedTuple):
    """What became of the rows that were scored."""

    rows: int
    errors: int
    model_error: str | None  # One of the model's own, given only if no row has a result.


def score_rows(exported: Exported | InStorage, rows: Sequence[Any], device: str, threads: int) -> Sequence[Any]:
    """Give each row's values and error. An executor loads the model once, and keeps it."""
    from sparkdl_sync.serving.scoring import scorer

    return scorer(exported, device, threads).score(rows)


def write_for_files(
    executors: Executors, source: Location, model: Exported | InStorage, out: Location, *, is_csv: bool
) -> Counts:
    """Write a row for each image, by path. Embeddings in Parquet make a folder, and all else one file."""
    work = out.parent
    images = _images_in(source, work, executors)
    is_folder = predictions.is_embedding(model.card) and not is_csv
    size = min(max(64, len(images) // 16), _FILES_IN_A_TASK)
    starts = range(0, len(images), size)
    job = uuid.uuid4()
    parts = [(out if is_folder else work / "scored") / f"part-{n:07d}-{job}-c000.parquet" for n in range(len(starts))]
    shares = [(part, images[start : start + size]) for part, start in zip(parts, starts, strict=True)]
    write = functools.partial(_write_part, model, given.resolve(source)[0])
    counts = executors.map("Scoring", "images", write, shares, lambda share: len(share[1]))
    if not is_folder:
        executors.map("Writing", "files", functools.partial(_join, parts, is_csv=is_csv), [out], lambda _: 1)
    errors = sum(each.errors for each in counts)
    raised = (each.model_error for each in counts if each.model_error and errors == len(images))
    return Counts(len(images), errors, next(raised, None))


def _images_in(source: Location, work: Location, executors: Executors) -> list[File]:
    root, files = given.resolve(source)
    tree = Tree(root, work, executors.map)
    layouts.index(tree, files)
    images = sorted(tree.images())
    if not images:
        raise UsageError(f"{source} has no images. Give images, a folder or an archive of them, or Parquet.")
    return images


def _write_part(model: Exported | InStorage, root: Location, share: tuple[Location, Sequence[File]]) -> Counts:
    """Score one task's share of the images, and write its rows."""
    part, files = share
    rows = [row for _, row in sorted(_scored(model, root, files), key=lambda numbered: numbered[0])]
    schema = schema_for_files(is_embedding=predictions.is_embedding(model.card))
    buffer = pa.BufferOutputStream()
    pq.write_table(pa.table(list(map(list, zip(*rows, strict=True))), schema=schema), buffer)
    part.write(buffer.getvalue().to_pybytes())
    errors = [row[-1] for row in rows if row[-1] is not None]
    raised = (error for error in errors if error.startswith(model_card.MODEL_RAISED) and len(errors) == len(rows))
    return Counts(len(rows), len(errors), next(raised, None))


def _scored(model: Exported | InStorage, root: Location, files: Sequence[File]) -> Iterator[tuple[int, list[Any]]]:
    """Yield each file's index and its row."""
    from sparkdl_sync.cluster.spark.scoring import task_processor

    contents = read_files(files, root)
    device, threads = task_processor()
    feature = only_image(model.card)
    while some := dict(islice(contents, _FILES_AT_ONCE)):
        images: list[Any] = list(some.values())
        if feature:
            images = [image if isinstance(image, Unreadable) else {feature: image, PROBLEM: None} for image in images]
        for index, (values, error) in zip(some, score_rows(model, images, device, threads), strict=True):
            yield index, [storable(files[index].path), *_cells(model.card, values), error and storable(error)]


def _cells(card: dict[str, Any], values: list[float] | None) -> list[Any]:
    """Give a file's embedding; or its prediction, with commas between several, and the top probability."""
    if predictions.is_embedding(card):
        return [values]
    if values is None:
        return [None, None]
    if not card["classes"]:
        return [",".join(map(str, values)), None]
    named = predictions.prediction(card, "array<string>" if card["outputs"] == "labels" else "string", values)
    return [named if isinstance(named, str) else ",".join(named), max(values)]


def _join(parts: Sequence[Location], out: Location, *, is_csv: bool) -> None:
    """Make one file of the parts, holding one of them at a time."""
    tables = (pq.ParquetFile(pa.BufferReader(part.read())).read() for part in parts)
    first = next(tables)
    if is_csv:
        rows = (list(row.values()) for table in chain([first], tables) for row in table.to_pylist())
        out.write(as_csv(first.column_names, rows))
        return
    with tempfile.TemporaryFile() as file:
        with pq.ParquetWriter(file, first.schema) as writer:
            for table in chain([first], tables):
                writer.write_table(table)
        file.seek(0)
        out.write(iter(functools.partial(file.read, _CHUNK_BYTES), b""))
