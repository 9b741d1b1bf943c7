"""Scores a DataFrame, or a source of images, with an exported model."""

from __future__ import annotations

import contextlib
import csv
import functools
import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from sparkdl_sync.console import count, say
from sparkdl_sync.data.manifest import is_dataset
from sparkdl_sync.errors import UsageError
from sparkdl_sync.runs import model_card
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.runs.model_card import Exported
from sparkdl_sync.storage import Location
from sparkdl_sync.text import storable

NAMES = ("prediction", "probability", "error")
_FILES_IN_A_TASK = 2048
# Several of the model's batches, so that a GPU has one while the next is decoded.
_FILES_AT_ONCE = 256


def score_rows(exported: Exported, rows: Sequence[Any], device: str, threads: int) -> Sequence[Any]:
    from sparkdl_sync.train.scoring import scorer

    return scorer(exported, device, threads).score(rows)


def transform(
    frame: Any,
    exported: Exported,
    inputs: Sequence[str] | None = None,
    names: Sequence[str] = NAMES,
    *,
    top: bool = False,
) -> Any:
    """With `top`, the probability is that of the predicted class alone."""
    from sparkdl_sync.spark.scoring import with_scores

    if exported.objects:
        from sparkdl_sync.train.export import subject_of

        subject_of(exported)  # It says now if the transform is missing.
    assert exported.key  # Computed once here, and not in every task.
    return with_scores(frame, exported.card, inputs, functools.partial(score_rows, exported), names, top=top)


def check_prediction(run: Location, source: Location, out: Location, *, overwrite: bool) -> None:
    from sparkdl_sync.data.sources import given

    RunFolder(run).require_started()
    model_card.read_card(RunFolder(run).model)
    if not is_dataset(source):
        given.resolve(source)
    if out.contains(source) or out.contains(run):
        raise UsageError(f"{out} holds the source or the run. Write the predictions elsewhere.")
    if out.exists() and not overwrite:
        raise UsageError(f"{out} exists. Choose another path, or add --overwrite.")
    if out.is_dir() and any(not (e.name.endswith(".parquet") or e.name.startswith(("_", "."))) for e in out.list()):
        raise UsageError(f"{out} is a folder of other files, so it is never replaced. Choose another path.")
    out.parent.require_writable()


def predict(run: Location, source: Location, out: Location, master: str | None, *, overwrite: bool) -> dict[str, Any]:
    check_prediction(run, source, out, overwrite=overwrite)

    from sparkdl_sync.data.foreign import listed
    from sparkdl_sync.data.sources.parquet import data_files
    from sparkdl_sync.spark.ingest import Executors
    from sparkdl_sync.train.export import read_exported

    exported, source = read_exported(RunFolder(run).model), source / "val" if is_dataset(source) else source
    tree = listed(source) if source.exists() else None
    is_table = tree is not None and len(data_files(tree)) > len(tree.images())
    if not is_table and "table" in exported.card["preprocessing"]:
        raise UsageError(f"This model takes rows of numbers, and {source} has no Parquet. Give a Parquet table.")
    partial = out.parent / f".{out.name}.partial"
    with contextlib.ExitStack() as stack:
        stack.callback(partial.remove)
        partial.remove()
        (partial / "begun").write(b"")
        executors = Executors(stack, master, [partial])
        if is_table:
            rows, failed = _of_table(executors, source, exported, partial / "out", as_csv=_is_csv(out))
        else:
            scored = _of_files(executors, source, exported, partial)
            rows, failed = len(scored), sum(row[-1] is not None for row in scored)
            (partial / "out").write(_csv(["id", *NAMES], scored) if _is_csv(out) else _parquet(scored))
        out.remove()
        (partial / "out").rename(out)
    say(
        f"Wrote {out}: {count(rows, 'row')}"
        + (f", {failed:,} of them with an error in place of a prediction." if failed else ".")
    )
    return {"out": str(out), "rows": rows, "errors": failed}


def _is_csv(out: Location) -> bool:
    return out.name.lower().endswith(".csv")


def _of_table(executors: Any, source: Location, exported: Exported, out: Location, *, as_csv: bool) -> tuple[int, int]:
    from sparkdl_sync.spark.ingest import spark_uri

    # Written first in any case, so that the model runs once, and on all executors at a time.
    written = out.parent / "scored" if as_csv else out
    transform(executors.read_parquet(source), exported, top=True).write.parquet(spark_uri(written))
    scored = executors.read_parquet(written)
    if as_csv:
        plain = [name for name, kind in scored.dtypes if kind != "binary" and not kind.startswith("struct")]
        out.write(_csv(plain, scored.select(*(scored[f"`{name}`"] for name in plain)).toLocalIterator()))
    return scored.count(), scored.where("error IS NOT NULL").count()


def _of_files(executors: Any, source: Location, exported: Exported, work: Location) -> list[tuple[Any, ...]]:
    from sparkdl_sync.data import sources
    from sparkdl_sync.data.index.tree import Tree
    from sparkdl_sync.data.sources import given

    root, files = given.resolve(source)
    tree = Tree(root, work, executors.map)
    sources.index(tree, files)
    images = sorted(tree.images())
    if not images:
        raise UsageError(f"{source} has no images. Give images, a folder or an archive of them, or Parquet.")
    size = min(max(64, len(images) // 16), _FILES_IN_A_TASK)
    shares = [images[start : start + size] for start in range(0, len(images), size)]
    assert exported.key
    done = executors.map("Scoring", "images", functools.partial(_score_files, exported, root), shares, len)
    return [row for rows in done for row in rows]


def _score_files(exported: Exported, root: Location, files: Sequence[Any]) -> list[tuple[Any, ...]]:
    from sparkdl_sync.data.index.file import read_files
    from sparkdl_sync.spark.scoring import task_processor

    contents, rows, processor = read_files(files, root), {}, task_processor()
    while some := list(islice(contents, _FILES_AT_ONCE)):
        for (index, _), (values, error) in zip(
            some, score_rows(exported, [raw for _, raw in some], *processor), strict=True
        ):
            name = values and exported.card["classes"][values.index(max(values))]
            rows[index] = (storable(files[index].path), name, values and max(values), error and storable(error))
    return [rows[index] for index in sorted(rows)]


def _parquet(rows: Sequence[tuple[Any, ...]]) -> bytes:
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = pa.schema(zip(["id", *NAMES], [pa.string(), pa.string(), pa.float64(), pa.string()], strict=True))
    buffer = io.BytesIO()
    pq.write_table(pa.table(list(map(list, zip(*rows, strict=True))), schema=schema), buffer)
    return buffer.getvalue()


def _csv(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Iterator[bytes]:
    def text(cell: Any) -> Any:
        """A spreadsheet would run a cell that starts like a formula."""
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell

    remaining, some = iter(rows), [header]
    while some:
        buffer = io.StringIO()
        csv.writer(buffer).writerows(map(text, row) for row in some)
        yield buffer.getvalue().encode()
        some = list(islice(remaining, 4096))
