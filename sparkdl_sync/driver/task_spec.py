"""Describes the task of a run, and refuses settings and data that do not go together."""

from __future__ import annotations

from dataclasses import replace

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.dataset.manifest import Manifest
from sparkdl_sync.errors import UsageError, did_you_mean
from sparkdl_sync.formats import encoding_files, model_card, model_files
from sparkdl_sync.formats.encoding_files import TRANSFORMER
from sparkdl_sync.runs import start_weights
from sparkdl_sync.storage import Location, locate
from sparkdl_sync.tasks.spec import OwnParts, TaskSpec

_RECIPES = {"images": "a recipe for images", "table": "the recipe tabular", "text": "the recipe finetune-text"}
_MOST_PROBABILITY_BYTES = 2**30


def task_spec(config: RunConfig, dataset: Location, manifest: Manifest, parts: OwnParts | None) -> TaskSpec:
    """Give the spec of a run. A user's own parts are tried on a few rows."""
    if parts is None and config.is_custom:
        raise UsageError("This recipe is for a model of your own. Give the model to sds.fit, in Python.")
    schema = manifest.schema
    spec = TaskSpec.of(manifest, parts)
    if parts is None and (spec.domain != config.domain or schema.layout in ("named", "joined")):
        raise UsageError(f"{dataset} was not made for {_RECIPES[config.domain]}. Give the data that it was made from.")
    if parts and not parts.step and not spec.has_label:
        raise UsageError("The table has no column 'label' to predict. Name the label with label=, or give a step=.")
    if parts and parts.step and spec.has_weights:
        raise UsageError("weight= weighs a loss of outputs and labels. Give your step the weights as a feature.")
    if config.cutmix and not (schema.is_one_image and not spec.has_weights):
        raise UsageError("cutmix cuts images, and takes neither other features nor weights.")
    if config.mixup and (schema.weight or not (schema.layout == "joined" or schema.is_one_image)):
        raise UsageError("mixup blends one tensor of inputs, and takes neither a dict of features nor weights.")
    names = schema.files + ([TRANSFORMER] if config.domain == "text" else [])
    spec = replace(spec, files=encoding_files.read(dataset, names))
    _require_same_vocabularies(config, spec)
    if parts is not None:
        from sparkdl_sync.recipes.custom import trial

        spec = trial.tried(config, spec, dataset, manifest)
    elif schema.label and schema.label.kind == "class" and len(spec.classes) < 2 and not schema.has_ids:
        raise UsageError(
            f"The label {schema.label.source} is {spec.classes[0]} in every row, so there is nothing to learn."
        )
    _require_measured(config, spec, manifest.splits["val"].rows)
    return spec


def _require_measured(config: RunConfig, spec: TaskSpec, val_rows: int) -> None:
    """Refuse now a metric that training would not measure."""
    measured = [f"train_{name}" for name in ("loss", *spec.step_use.trained)]
    measured += [f"val_{name}" for name in spec.possible_metrics]
    for name, setting in config.named_metrics.items():
        if name not in measured:
            fault = "can never be met" if setting.startswith("require") else "cannot be measured"
            advice = (
                " For a regression, set data.task=regression."
                if not spec.schema.is_one_image and not spec.own and spec.classes
                else ""
            )
            raise UsageError(
                f"{setting} {fault}, because this run measures only {', '.join(measured)}."
                f"{did_you_mean(name, measured) or advice}"
            )
    if "val_auc" in config.named_metrics and spec.validates_one_class:
        raise UsageError("AUC needs two classes, and the rows that validate have one. Give val_data with both.")
    if "val_auc" in config.named_metrics and 4 * val_rows * len(spec.classes) > _MOST_PROBABILITY_BYTES:
        raise UsageError(f"AUC over {val_rows:,} rows and {len(spec.classes):,} classes would take over 1 GB. Use f1.")


def _require_same_vocabularies(config: RunConfig, spec: TaskSpec) -> None:
    """Weights of the same shape would load, and each id would silently get another's embedding."""
    if not config.init_from:
        return
    folder = start_weights.model_folder(locate(config.init_from))
    if not model_files.has_model(folder):
        return
    theirs = model_card.read_card(folder).files
    for name, digest in encoding_files.digests(spec.files).items():
        if theirs.get(name, digest) != digest and name.startswith("vocabulary"):
            raise UsageError(
                f"init_from={config.init_from} was trained with other vocabularies than this data has, so its "
                "embeddings do not fit. Train without init_from."
            )
