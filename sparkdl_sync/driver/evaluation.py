"""Measures a run's exported model on a dataset or a table."""

from __future__ import annotations

import contextlib
import uuid
from dataclasses import replace
from typing import Any

from sparkdl_sync.arithmetic import ceil_div
from sparkdl_sync.cluster.launch.gang import run_gang
from sparkdl_sync.cluster.launch.launcher import Request
from sparkdl_sync.columns.number_label import NumberLabel
from sparkdl_sync.config.resolve import validate
from sparkdl_sync.config.schema import RunConfig, flatten
from sparkdl_sync.console import Progress, say
from sparkdl_sync.dataset.manifest import Manifest, is_dataset, require_files
from sparkdl_sync.dataset.opening import open_dataset
from sparkdl_sync.dataset.writing import tables
from sparkdl_sync.driver import given_tables
from sparkdl_sync.driver.announcement import say_positive
from sparkdl_sync.driver.gangs import GangSource, check_request
from sparkdl_sync.driver.given_tables import GetExecutors
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats import model_card
from sparkdl_sync.formats.migrations import runs
from sparkdl_sync.formats.model_card import Exported, LossUse, ModelCard
from sparkdl_sync.recipes.recipe import Recipe
from sparkdl_sync.report.terminal import show_output
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.runs.messages import Evaluating, Message
from sparkdl_sync.schedule import memory
from sparkdl_sync.sources import image_columns
from sparkdl_sync.sources.remarks import count_remarks, say_remarks
from sparkdl_sync.sources.survey import checked_against
from sparkdl_sync.storage import Location, locate
from sparkdl_sync.tasks.spec import OwnParts, TaskSpec
from sparkdl_sync.worker.jobs import EvaluationJob


def check_evaluation(run: Location, data: Location | str, split: str, workers: int | None, device: str) -> Request:
    """Make the checks that need no Spark, and give the gang to ask for."""
    folder = RunFolder(run)
    config = _config(folder, workers, device)
    card = model_card.read_card(folder.model)
    if _is_table(card, data):
        given_tables.check_table(data)
        return _request(config, workers, config.lane_count)
    _, manifest = _opened(folder, card, locate(data), split)
    return _request(config, workers, ceil_div(manifest.splits[split].rows, config.micro_batch))


def evaluate(
    run: Location,
    data: Any,
    split: str,
    workers: int | None,
    gangs: GangSource,
    device: str = "auto",
    *,
    master: str | None = None,
    exported: Exported | None = None,
    parts: OwnParts | None = None,
) -> dict[str, float]:
    """Measure the model on a dataset's split, or on all of a table. `parts` have a user's loss and metrics."""
    folder = RunFolder(run)
    config = _config(folder, workers, device)
    card = model_card.read_card(folder.model)
    with contextlib.ExitStack() as stack:
        label_map: list[int] = []
        if _is_table(card, data):
            if split != "val":
                raise UsageError(f"A table has no split '{split}': all of its rows are measured. Leave --split out.")
            run.require_writable()
            exported, spec = _model(folder, exported, parts)
            dataset = folder.data / f"evaluate-{uuid.uuid4().hex[:8]}"
            stack.callback(dataset.remove)
            _write_table(
                exported.recipe, config, spec, data, given_tables.lazy_executors(stack, master, workers), dataset
            )
            dataset, manifest = open_dataset(dataset)
            spec = replace(spec, schema=manifest.schema)
        else:
            dataset, manifest = _opened(folder, card, locate(data), split)
            exported, spec = _model(folder, exported, parts)
            if manifest.schema.image and spec.schema.is_image_classes:
                image = spec.schema.features[0].changed(stored=manifest.schema.image.stored)
                spec = replace(spec, schema=spec.schema.changed(features=(image,)))
            index = {name: number for number, name in enumerate(spec.classes)}
            label_map = [index.get(name, 0) for name in manifest.classes]
        from sparkdl_sync.serving.large_models import for_executors

        say_positive(spec.outputs)
        is_reachable = not run.is_local or run.contains(dataset)
        model = for_executors(exported, folder.model if is_reachable else None)
        job = EvaluationJob(config, dataset, manifest, split, model, spec, label_map)
        return _measured(
            job, _request(config, workers, ceil_div(manifest.splits[split].rows, config.micro_batch)), gangs
        )


def _config(folder: RunFolder, workers: int | None, device: str) -> RunConfig:
    folder.require_started()
    # Where the model was trained says nothing about where it is evaluated.
    config = validate(
        flatten(folder.config().model_dump()) | {"backend": "auto", "device": device, "updates": "synchronous"}
    )
    check_request(workers, config.backend)
    return config


def _is_table(card: ModelCard, data: Any) -> bool:
    if given_tables.is_frame(data) or given_tables.may_be_in_catalog(data):
        return True
    return not (card.schema.is_image_classes or is_dataset(locate(data)))


def _write_table(
    recipe: Recipe, config: RunConfig, spec: TaskSpec, data: Any, executors: GetExecutors, dataset: Location
) -> None:
    """Write a table as a dataset with the model's own schema."""
    table = given_tables.open_table(data, spec.schema.sources, executors)
    schema = checked_against(spec.schema.changed(has_ids=False), table)
    label = schema.label
    if schema.is_image_classes and label and not schema.features[0].given_type:
        named = (config.data.image_column, config.data.label_column)
        options = ("a column called image", "a column called label")
        chosen = image_columns.choose_columns(table.partitions.schema, "the table", *named, options)
        schema = schema.with_sources([chosen.image]).changed(label=label.with_sources([chosen.label]))
    if isinstance(label, NumberLabel) and spec.outputs.predict_index:
        numbers = (*range(len(spec.classes)), *filter(None, [spec.loss_use.ignored_label]))
        schema = schema.changed(label=label.changed(class_numbers=numbers))
    recipe.check_rows(config, table, schema, spec.files)
    dataset.make_private_folder()
    say_remarks(count_remarks(table, schema, spec.files))
    scattered = given_tables.with_paths_scattered(table, schema, executors)
    tables.write_for_evaluation(scattered, schema, dataset, needs_labels=recipe.needs_labels)


def _opened(folder: RunFolder, card: ModelCard, dataset: Location, split: str) -> tuple[Location, Manifest]:
    """Open a dataset that suits the model."""
    dataset, manifest = open_dataset(dataset, folder.config().data, folder)
    are_images = card.schema.is_image_classes and manifest.schema.is_image_classes
    if not are_images and not runs.was_trained_on(runs.read(folder.root), manifest):
        raise UsageError(f"{dataset} was prepared for another model. Give the table that it was made from.")
    require_files(dataset, manifest)
    if split not in manifest.splits:
        raise UsageError(f"{dataset} has no split '{split}'. It has: {', '.join(manifest.splits)}.")
    present = [name for name, rows in zip(manifest.classes, manifest.splits[split].class_rows, strict=True) if rows]
    known = set(card.schema.classes)
    if unknown := [name for name in present if name not in known]:
        raise UsageError(
            f"{dataset} has classes that the model was not trained on: {', '.join(unknown[:5])}. "
            "Evaluate on a dataset with the model's classes."
        )
    return dataset, manifest


def _model(folder: RunFolder, exported: Exported | None, parts: OwnParts | None) -> tuple[Exported, TaskSpec]:
    from sparkdl_sync.serving.export import read_exported, spec_of

    exported = exported or read_exported(folder.model)
    spec = spec_of(exported)
    if parts is not None:
        return exported, replace(spec, own=parts)
    if not (spec.outputs.are_explained or spec.schema.is_chat):
        raise UsageError("Only your own loss or step can measure this model. Use the run that fit returns.")
    if exported.card.own_loss:
        say("A run does not store your loss or metrics, so the loss below is the default one.")
    return exported, replace(spec, loss_use=LossUse())


def _request(config: RunConfig, workers: int | None, most: int) -> Request:
    def memory_mb(cores: int, cuda: bool) -> int:
        return memory.base_mb(cuda=cuda) + memory.loader_mb(config, cores, cuda=cuda)

    return Request(workers, most, config.device, memory_mb)


def _measured(job: EvaluationJob, request: Request, gangs: GangSource) -> dict[str, float]:
    rows = job.manifest.splits[job.split].rows
    with gangs(request) as launcher, Progress("Evaluating", rows, f"{job.manifest.schema.unit}s") as progress:

        def on_message(message: Message) -> None:
            show_output(message)
            if isinstance(message, Evaluating):
                progress.update(message.done)

        return dict(run_gang(launcher, job, on_message, paths=[job.dataset])[0])
