"""`predict`: scores a table or a source of images, and writes the results."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from sparkdl_sync.columns.declared import require_count
from sparkdl_sync.console import count, one_line, say
from sparkdl_sync.dataset.manifest import is_dataset
from sparkdl_sync.driver import given_tables, scored_tables, work_folder
from sparkdl_sync.driver.prediction_output import NAMES, Counts, as_csv, batches_in
from sparkdl_sync.driver.scored_files import write_for_files
from sparkdl_sync.errors import SparkdlError, UsageError
from sparkdl_sync.formats import model_card
from sparkdl_sync.formats.model_card import Embedding, Exported
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.sources.layouts import given
from sparkdl_sync.sources.remarks import count_remarks, say_remarks
from sparkdl_sync.sources.survey import checked_against
from sparkdl_sync.storage import Location, locate
from sparkdl_sync.storage.replacing import Output, put_in_place, require_outside, require_replaceable

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

_PREDICTIONS = Output("a table of predictions", kind="predictions", marker="_SUCCESS")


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
    if exported.card.schema.is_chat:
        raise UsageError("A model of finetune-chat gives no embeddings. Use sds.Pretrained with an encoder.")
    from sparkdl_sync.recipes.embeddings import require_layer
    from sparkdl_sync.serving.export import build_model

    if layer is not None or exported.objects:
        require_layer(exported.objects.get("model") or build_model(exported), layer)
    return replace(exported, card=replace(exported.card, embedding=Embedding(layer)))


def with_new_tokens(exported: Exported, max_new_tokens: int) -> Exported:
    """Give the language model that writes up to so many tokens for a row."""
    if not exported.card.schema.is_chat:
        raise UsageError("Only a model of finetune-chat generates text. Use transform, or predict with no such option.")
    require_count("max_new_tokens", max_new_tokens)
    return replace(exported, card=replace(exported.card, max_new_tokens=max_new_tokens))


def check_prediction(
    run: Location | UntrainedModel, source: Location | str, out: Location, *, overwrite: bool
) -> Location | str | None:
    """Make every check that needs no Spark, and give the table to score. Image files give None."""
    inputs = []
    if isinstance(run, Location):
        RunFolder(run).require_started()
        model_card.read_card(RunFolder(run).model)
        inputs.append(run)
    if isinstance(source, Location) and is_dataset(source):
        source = source / "val"
        inputs.append(source)
    elif isinstance(source, Location):
        inputs += given.places_read(source)
    table = source if isinstance(source, str) or given_tables.format_of(source) else None
    # Among images, predictions do no harm. Within a table, they would be read as a part of it.
    if isinstance(table, Location) and table.contains(out):
        require_outside(out, table)
    place = require_replaceable(out, _PREDICTIONS, inputs=inputs, overwrite=overwrite)
    work_folder.require_usable(place, inputs)
    return table


def predict(
    run: Location | UntrainedModel,
    source: Location | str,
    out: Location,
    master: str | None,
    *,
    overwrite: bool,
    output: str = "prediction",
    layer: str | None = None,
    max_new_tokens: int | None = None,
) -> dict[str, Any]:
    """Score a source, and write the predictions to `out` once they are complete."""
    table = check_prediction(run, source, out, overwrite=overwrite)

    from sparkdl_sync.cluster.spark.executors import Executors
    from sparkdl_sync.recipes import untrained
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
    if max_new_tokens is not None:
        exported = with_new_tokens(exported, max_new_tokens)
    card = exported.card
    if table is None and [feature.kind for feature in card.inputs.features] != ["image"]:
        raise UsageError(f"This model takes rows of a table, and {source} is no Parquet, ORC, CSV or JSON Lines.")
    is_csv = out.name.lower().endswith(".csv")
    remarks = {}
    with work_folder.beside(out.resolved()) as work, contextlib.ExitStack() as stack:
        made = work / work_folder.MADE
        executors = Executors(stack, master, [work])
        if table is None:
            assert exported.key  # Computed once here, and not in every task.
            # Executors that see a local output see a local run too.
            model = for_executors(exported, folder if folder and (out.is_local or not folder.is_local) else None)
            counts = write_for_files(executors, locate(source), model, made, is_csv=is_csv)
        else:
            rows = given_tables.open_table(table, named or card.inputs.sources, lambda: executors, keep_notes=True)
            inputs = checked_against(scored_tables.inputs_in(rows, exported, named), rows)
            frame = given_tables.frame_of(rows, lambda: executors)
            values_as = "floats" if card.embedding else "highest"
            scored = scored_tables.scored_on_spark(frame, rows, exported, inputs, NAMES, folder, values_as)
            if is_csv and isinstance(source, Location) and is_dataset(source) and inputs.is_one_image:
                scored = scored.drop(*inputs.sources)  # Their ids name them.
            counts = _write_table(scored, made, is_csv=is_csv)
            remarks = count_remarks(rows, inputs, exported.files)
        if counts.errors == counts.rows and str(counts.first_error).startswith(model_card.MODEL_RAISED):
            raise SparkdlError(f"No row of {source} could be scored, so nothing was written. {counts.first_error}")
        # A file may have been put there meanwhile.
        put_in_place(made, require_replaceable(out, _PREDICTIONS, overwrite=overwrite), _PREDICTIONS)
    result = "an embedding" if card.embedding else "a prediction"
    errors = f", {counts.errors:,} of them with an error in place of {result}" if counts.errors else ""
    say(f"Wrote {out}: {count(counts.rows, 'row')}{errors}.")
    if counts.first_error:
        say(f"The first error is: {one_line(counts.first_error)}")
    say_remarks(remarks)
    return {"out": str(out), "rows": counts.rows, "errors": counts.errors, **({"values": remarks} if remarks else {})}


def _write_table(frame: DataFrame, out: Location, *, is_csv: bool) -> Counts:
    from sparkdl_sync.cluster.spark.partitions import arrow_schema
    from sparkdl_sync.cluster.spark.scoring import write_parquet

    # Written first in any case, so that the model runs once, and on all executors at a time.
    written = out.parent / "scored" if is_csv else out
    write_parquet(frame, written)
    parts = [written / name for name in sorted(entry.name for entry in written.list()) if name.endswith(".parquet")]
    if is_csv:
        out.write(as_csv(arrow_schema(frame), batches_in(parts)))
    return Counts.of(batch.column(0) for batch in batches_in(parts, frame.columns[-1:]))
