"""Starts a run from trained weights: those that `init_from` names, or those of a model that a run gave."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.config.resolve import validate
from sparkdl_sync.config.schema import CUSTOM, RunConfig, flatten
from sparkdl_sync.console import some
from sparkdl_sync.dataset.manifest import Manifest
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats import encoding_files, model_card, model_files
from sparkdl_sync.formats.outputs import Outputs
from sparkdl_sync.recipes import continuation, origins
from sparkdl_sync.recipes.origins import Origin
from sparkdl_sync.runs import identity
from sparkdl_sync.runs.checkpoints import Checkpoints
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.runs.start_weights import StartWeights, model_folder
from sparkdl_sync.storage import Location, locate
from sparkdl_sync.tasks.spec import OwnParts, TaskSpec

if TYPE_CHECKING:
    from torch import nn

    from sparkdl_sync.engine.worker import Worker
    from sparkdl_sync.recipes.recipe import Training

_PREPROCESSING = {"size", "centre_crop", "crop_fraction", "interpolation", "mean", "std"}
_ROWS_TRIED = 4
_SHAPE = ("width", "depth", "members", "embedding")


def has_checkpoint(run: RunFolder) -> bool:
    return run.checkpoints.newest(lambda _: None) is not None


def find(config: RunConfig) -> StartWeights:
    """Check what `init_from` names: a run, its model folder, or a .safetensors file such as a checkpoint's."""
    place = locate(str(config.init_from))
    if not place.exists():
        raise UsageError(f"init_from={place} does not exist.{place.suggestion()}")
    if not place.is_dir():
        if not place.name.endswith(".safetensors"):
            raise UsageError(f"init_from={place} is neither a run nor a .safetensors file. Give one of those.")
        origin = origins.at(place)
        return StartWeights(
            place, origin.classes if origin else None, parts=Checkpoints(place.parent).files_with(place)
        )
    folder = model_folder(place)
    if not model_files.has_model(folder):
        raise UsageError(f"init_from={place} has no exported model. Finish it, or name a file in its checkpoints/.")
    card = model_card.read_card(folder)
    if card.architecture not in (config.model, CUSTOM):
        raise UsageError(f"init_from={place} is not a {config.model}. Set model={card.architecture}.")
    for key in _SHAPE if card.tabular else ():
        if (theirs := getattr(card.tabular, key)) != getattr(config.tabular, key):
            raise UsageError(
                f"init_from={place} has tabular.{key}={theirs}, and its weights fit no other. Leave that out."
            )
    return StartWeights(folder / model_files.WEIGHTS, card.outputs.classes or card.schema.classes)


def for_reading(config: RunConfig, label: str, run: RunFolder) -> RunConfig:
    """Give the settings by which a table's columns get the kinds that they had in the earlier run."""
    origin = _origin(config, run)
    if origin is None:
        return config
    old = origin.columns
    categories = [feature.source for feature in old.features if feature.kind == "category"]
    kinds: dict[str, Any] = {"data.categories": (*config.data.categories, *categories)}
    if config.data.task == "auto" and continuation.is_same_label(label, origin):
        kinds["data.task"] = "classification" if old.classes else "regression"
    return validate(_preprocessing(origin) | flatten(config.model_dump(exclude_unset=True)) | kinds)


def with_preprocessing(config: RunConfig, run: RunFolder, parts: OwnParts | None) -> RunConfig:
    """Prepare images, cut texts and shape a table's model as the earlier run did, unless the settings say."""
    if not config.init_from and not (parts and origins.marked(parts.model)):
        return config
    if identity.has_begun(run):
        settings = flatten(run.config().model_dump(include={"image": _PREPROCESSING, "text": True, "tabular": True}))
    else:
        origin = _origin(config, run, parts)
        settings = _preprocessing(origin) if origin else {}
    if config.image.crop_fraction:
        settings.pop("image.centre_crop", None)
    return validate(settings | flatten(config.model_dump(exclude_unset=True)))


def _preprocessing(origin: Origin) -> dict[str, Any]:
    old = origin.columns
    if old.image and not origin.preprocessing.transform:
        return flatten({"image": origin.preprocessing.image_settings().model_dump(include=_PREPROCESSING)})
    if old.layout == "single" and old.features[0].kind == "text":
        return {"text.max_tokens": json.loads(origin.files[old.files[0]])["truncation"]["max_length"]}
    return flatten({"tabular": origin.tabular.model_dump()}) if origin.tabular else {}


def sizes(config: RunConfig, dataset: Location, manifest: Manifest, run: RunFolder) -> dict[str, int]:
    """Give the rows that each feature's embedding needs, for the earlier run's values and for today's."""
    origin = _origin(config, run)
    if origin is None:
        return manifest.schema.sizes
    files = encoding_files.read(manifest.encoding_root(dataset), manifest.schema.files)
    return continuation.following(origin, manifest.schema, files)[0].sizes


def continued(config: RunConfig, spec: TaskSpec, run: RunFolder | None) -> TaskSpec:
    """Keep the earlier model's vocabularies and scales. A run that has begun keeps those that it began with."""
    is_new = run is None or not identity.has_begun(run)
    origin = _origin(config, run, spec.own)
    tables = []
    if spec.own:
        from sparkdl_sync.tasks.adoption import embeddings

        origins.unmark(spec.own.model)
        tables = [len(table) for table in embeddings(spec.own.model).values()]
    decided = None
    if origin:
        schema, files = continuation.following(origin, spec.schema, spec.files, tables)
        scales = Outputs.for_label(schema.label).model_dump(include={"means", "deviations"})
        spec = replace(spec, schema=schema, files=files, outputs=spec.outputs.changed(**scales))
        if spec.own and len(schema.classes) == 2:
            # This settles the order, so that one output goes on standing for the same class.
            spec = spec.with_classes(origin.classes if set(schema.classes) == set(origin.classes) else schema.classes)
            schema = spec.schema
        if is_new and not config.init_from:
            _require_same_rows(origin, schema, tables)
        is_decided = spec.label_map or not schema.is_image_classes
        decided = Origin(columns=schema, files=files, classes=schema.classes) if is_decided else None
    elif is_new and config.init_from:
        _require_no_encoding(config, spec.schema)
    if run and is_new:
        origins.record(run, decided)
    return spec


def _origin(config: RunConfig, run: RunFolder | None, parts: OwnParts | None = None) -> Origin | None:
    if run and identity.has_begun(run):
        return origins.recorded(run)
    if config.init_from:
        return origins.at(locate(config.init_from))
    return origins.marked(parts.model) if parts else None


def _require_no_encoding(config: RunConfig, schema: Schema) -> None:
    find(config)
    if fitted := [source for column in schema.columns if column.is_fitted for source in column.sources]:
        raise UsageError(
            f"init_from={config.init_from} has only weights, and not the vocabularies and scales of {some(fitted)} "
            "that they were trained with. Give the run that they came from: init_from=RUN."
        )


def _require_same_rows(origin: Origin, schema: Schema, tables: list[int]) -> None:
    """Refuse a model that a run gave, where its weights would have to move or to grow."""
    old = origin.columns
    faults = [
        f"{feature.source} has more values than its embedding has rows"
        for feature, twin in continuation.twins(schema, old)
        if feature.kind == "category"
        and feature.size != twin.size
        and (twin.size in tables or max(tables, default=0) < (feature.size or 0))
        and feature.size not in tables
    ]
    if schema.classes and len(schema.classes) == len(origin.classes):
        from sparkdl_sync.tasks.adoption import old_rows

        rows = old_rows(schema.label, schema.classes, origin.classes)
        if any(old_row not in (None, row) for row, old_row in enumerate(rows)):
            faults.append(f"its outputs are {some(origin.classes)}, and today's classes are {some(schema.classes)}")
    if old.label and old.label.is_fitted:
        faults.append(f"it predicts {old.label.source} on a scale of its own")
    if faults:
        raise UsageError(
            f"The model was trained by another run, and {faults[0]}. Give fit what that run was given, a recipe or "
            "a function that makes the model from `sizes`, with init_from=THAT_RUN."
        )


def load(model: nn.Module, training: Training, worker: Worker, head: str) -> None:
    """Load a training's start weights, and say which classes are new. `head` names the last layer, if it is known."""
    from sparkdl_sync.tasks.adoption import adopt

    assert training.start_weights is not None
    spec = training.spec
    source = training.config.init_from
    origin = origins.at(locate(source)) if source and spec.schema.sizes else None
    pairs = continuation.twins(spec.schema, origin.columns) if origin else []
    grown = [(old.size, feature.size) for feature, old in pairs if old.size and feature.size]
    kept = adopt(model, training.start_weights, spec, head, grown, _on_first_rows(training, worker))
    if source:
        new = [name for name in spec.classes if name not in kept]
        anew = f", with new weights for {some(new)}" if kept else ", with a new last layer"
        worker.notify(f"Starting from {source}{anew if new else ''}.")


def _on_first_rows(training: Training, worker: Worker) -> Callable[[nn.Module], Any]:
    """Give a function that applies a model to a few rows."""

    def apply(model: nn.Module) -> Any:
        import numpy as np

        from sparkdl_sync.dataset.loader import InputEncoder
        from sparkdl_sync.dataset.reader import SplitReader
        from sparkdl_sync.recipes.registry import recipe_of
        from sparkdl_sync.torch_private import map_tensors

        spec = training.spec
        recipe = recipe_of(training.config)
        device = worker.processor.device
        encoder = InputEncoder(spec.schema, spec.call, recipe.loading(spec, training.config.image, device))
        samples = np.arange(min(_ROWS_TRIED, training.manifest.splits["train"].group_rows[0]))
        rows = SplitReader(training.dataset, training.manifest, "train", encoder.columns).rows_at(samples.tolist())
        loaded = encoder.loaded(rows, samples)
        inputs = encoder.finish(map_tensors(lambda tensor: tensor.to(device), loaded), training=False)
        return recipe.forward(spec)(model, inputs)

    return apply
