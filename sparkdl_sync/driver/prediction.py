"""Scores a DataFrame, or a source of images, with an exported model."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from sparkdl_sync.console import count, say
from sparkdl_sync.driver import given_tables
from sparkdl_sync.driver.data_kinds import CsvTable, ImageParquet, NumberParquet, Prepared, classify
from sparkdl_sync.driver.prediction_output import NAMES, PREDICTIONS, WORK, WORK_MARKER, WORK_PATH, as_csv
from sparkdl_sync.driver.scored_files import Counts, score_rows, write_for_files
from sparkdl_sync.errors import SparkdlError, UsageError
from sparkdl_sync.formats import model_card
from sparkdl_sync.formats.model_card import Exported
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.serving import predictions
from sparkdl_sync.sources.layouts import given
from sparkdl_sync.storage import Location
from sparkdl_sync.storage.replacing import discard, put_in_place, remove_own, require_outside, require_replaceable
from sparkdl_sync.tasks.card_columns import column_names, only_image

if TYPE_CHECKING:
    from sparkdl_sync.cluster.spark.executors import Executors


class UntrainedModel(NamedTuple):
    """A pretrained model that `predict` uses in place of a run's."""

    name: str
    column: str | None = None


def with_output(exported: Exported, output: str, layer: str | None) -> Exported:
    """Give the model that yields predictions, or the one that yields embeddings."""
    if output not in ("prediction", "embedding"):
        raise UsageError(f'output is {output!r}; use "prediction" or "embedding".')
    if output == "prediction":
        if layer is not None:
            raise UsageError("layer says where embeddings are taken. Ask for the output embedding too.")
        return exported
    from sparkdl_sync.serving.embeddings import require_layer
    from sparkdl_sync.serving.export import build_model

    if layer is not None or exported.objects:
        require_layer(exported.objects.get("model") or build_model(exported), layer)
    return replace(exported, card=exported.card | {"embedding": {"layer": layer}})


def transform(
    frame: Any,
    exported: Exported,
    inputs: Sequence[str] | None = None,
    names: Sequence[str] = NAMES,
    *,
    top: bool = False,
    folder: Location | None = None,
) -> Any:
    """Add a model's predictions to a DataFrame. With `top`, the probability is the predicted class's alone.

    `folder` holds the model. Executors read a large one from there, unless it is a path that they may not see.
    """
    from sparkdl_sync.cluster.spark.resources import is_local
    from sparkdl_sync.cluster.spark.scoring import with_scores
    from sparkdl_sync.serving.large_models import for_executors

    if exported.objects:
        from sparkdl_sync.serving.export import spec_of

        spec_of(exported)  # It says now if the transform is missing.
    assert exported.key  # Computed once here, and not in every task.
    is_reachable = folder and (not folder.is_local or is_local(frame.sparkSession.conf.get("spark.master", "")))
    sent = for_executors(exported, folder if is_reachable else None)
    return with_scores(frame, exported.card, inputs, functools.partial(score_rows, sent), names, top=top)


def check_prediction(
    run: Location | UntrainedModel, source: Location, out: Location, *, overwrite: bool
) -> ImageParquet | NumberParquet | CsvTable | None:
    """Make every check that needs no Spark, and give the table to score. Image files give None."""
    inputs = []
    takes_table = True
    if isinstance(run, Location):
        RunFolder(run).require_started()
        takes_table = predictions.takes_table(model_card.read_card(RunFolder(run).model))
        inputs.append(run)
    kind = classify(source)
    if takes_table and given_tables.is_csv(source):
        kind = CsvTable(source)
    if isinstance(kind, Prepared):
        inputs.append(source / "val")
        kind = classify(source / "val")
    else:
        inputs += given.places_read(source, *given.resolve(source))
    table = kind if isinstance(kind, ImageParquet | NumberParquet | CsvTable) else None
    # Among images, predictions do no harm. Within a table, they would be read as a part of it.
    if table and table.location.contains(out):
        require_outside(out, table.location)
    place = require_replaceable(out, PREDICTIONS, inputs=inputs, overwrite=overwrite)
    require_replaceable(_work_folder(place), WORK, inputs=inputs)
    place.parent.require_writable()
    return table


def predict(
    run: Location | UntrainedModel,
    source: Location,
    out: Location,
    master: str | None,
    *,
    overwrite: bool,
    output: str = "prediction",
    layer: str | None = None,
) -> dict[str, Any]:
    """Score a source, and write the predictions to `out` once they are complete."""
    table = check_prediction(run, source, out, overwrite=overwrite)

    from sparkdl_sync.cluster.spark.executors import Executors
    from sparkdl_sync.serving import untrained
    from sparkdl_sync.serving.export import read_exported
    from sparkdl_sync.serving.large_models import for_executors

    folder = None
    named = None
    if isinstance(run, Location):
        folder = RunFolder(run).model
        exported = with_output(read_exported(folder), output, layer)
    else:
        exported = untrained.fetch(run.name)
        named = [run.column] if run.column else None
    columns = column_names(exported.card)
    if table is None and columns and not only_image(exported.card):
        raise UsageError(f"This model takes rows of a table, and {source} has no Parquet or CSV. Give one of those.")
    is_csv = out.name.lower().endswith(".csv")
    with _working_beside(out.resolved()) as work, contextlib.ExitStack() as stack:
        executors = Executors(stack, master, [work])
        if table is None:
            assert exported.key  # Computed once here, and not in every task.
            # Executors that see a local output see a local run too.
            model = for_executors(exported, folder if folder and (out.is_local or not folder.is_local) else None)
            counts = write_for_files(executors, source, model, work / "out", is_csv=is_csv)
        else:
            if isinstance(table, CsvTable):
                frame = given_tables.open_table(source, (named or columns or ["path"])[0], lambda: executors)
                frame = given_tables.with_image_paths(
                    frame, source, column_names(exported.card, "image") if columns else named or ()
                )
            else:
                frame = executors.read_parquet(table.location, table.listing)
            scored = transform(frame, exported, named, top=True, folder=folder)
            counts = _write_table(executors, scored, work / "out", is_csv=is_csv)
        if counts.model_error:
            raise SparkdlError(f"No row of {source} could be scored, so nothing was written. {counts.model_error}")
        # A file may have been put there meanwhile.
        put_in_place(work / "out", require_replaceable(out, PREDICTIONS, overwrite=overwrite))
    result = "an embedding" if predictions.is_embedding(exported.card) else "a prediction"
    errors = f", {counts.errors:,} of them with an error in place of {result}" if counts.errors else ""
    say(f"Wrote {out}: {count(counts.rows, 'row')}{errors}.")
    return {"out": str(out), "rows": counts.rows, "errors": counts.errors}


def _work_folder(out: Location) -> Location:
    return out.parent / f".{out.name}.partial"


@contextlib.contextmanager
def _working_beside(out: Location) -> Iterator[Location]:
    """Give a hidden, private folder that lasts for the block, cleared of what a killed `predict` left in it."""
    work = require_replaceable(_work_folder(out), WORK)
    remove_own(work, WORK_PATH.fullmatch)
    try:
        work.make_private_folder()
        (work / WORK_MARKER).write(b"")
        yield work
    finally:
        discard(work, WORK_PATH.fullmatch)


def _write_table(executors: Executors, frame: Any, out: Location, *, is_csv: bool) -> Counts:
    from sparkdl_sync.cluster.spark.scoring import rows_in_order, write_parquet

    # Written first in any case, so that the model runs once, and on all executors at a time.
    written = out.parent / "scored" if is_csv else out
    write_parquet(frame, written)
    scored = executors.read_parquet(written)
    if is_csv:
        plain = [name for name, kind in scored.dtypes if kind != "binary" and not kind.startswith("struct")]
        out.write(as_csv(plain, rows_in_order(scored, plain)))
    rows = scored.count()
    errors = scored.where("error IS NOT NULL").count()
    raised = scored.select("error").where(scored["error"].startswith(model_card.MODEL_RAISED))
    example = raised.first() if errors == rows else None
    return Counts(rows, errors, example["error"] if example else None)
