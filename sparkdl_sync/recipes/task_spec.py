"""Describes the task of a run, and refuses settings and data that do not go together."""

from __future__ import annotations

from dataclasses import replace

from sparkdl_sync.config import metric_names
from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.dataset.manifest import Manifest
from sparkdl_sync.errors import UsageError, did_you_mean
from sparkdl_sync.formats import encoding_files
from sparkdl_sync.recipes import init_from
from sparkdl_sync.recipes.recipe import Recipe
from sparkdl_sync.runs import identity
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import Location
from sparkdl_sync.tasks.balance import balanced
from sparkdl_sync.tasks.measured import goals_of, possible_metrics
from sparkdl_sync.tasks.positive import positive_class
from sparkdl_sync.tasks.spec import OwnParts, TaskSpec

_MOST_PROBABILITY_BYTES = 2**30


def task_spec(
    recipe: Recipe,
    config: RunConfig,
    dataset: Location,
    manifest: Manifest,
    parts: OwnParts | None = None,
    run: RunFolder | None = None,
) -> TaskSpec:
    """Give the spec of a run, with any parts that a user gave to `fit`."""
    schema = manifest.schema
    if not recipe.takes(schema):
        raise UsageError(
            f"{dataset} was not made for {recipe.description}. "
            "Give the data that it was made from, or prepare it with that recipe."
        )
    if (config.mixup or config.cutmix) and schema.label and schema.label.is_map:
        raise UsageError(f"mixup and cutmix do not blend {schema.label.source} with its images. Leave them out.")
    if config.cutmix and not (schema.is_one_image and schema.weight is None):
        raise UsageError("cutmix cuts images, and takes neither other features nor weights.")
    if config.mixup and (schema.weight or not (schema.layout == "joined" or schema.is_one_image)):
        raise UsageError("mixup blends one tensor of inputs, and takes neither a dict of features nor weights.")
    files = encoding_files.read(manifest.encoding_root(dataset), [*schema.files, *recipe.files])
    keeps_former_defaults = run is not None and identity.keeps_former_defaults(run)
    spec = replace(TaskSpec.of(manifest, parts), files=files, keeps_former_defaults=keeps_former_defaults)
    spec = recipe.tried(config, init_from.continued(config, spec, run), dataset, manifest)
    _require_measured(config, spec, manifest.splits["val"].rows)
    _require_no_lost_class(config, dataset, manifest)
    goals_of(config, spec).check()
    if config.balance and not keeps_former_defaults:
        spec = balanced(spec, dataset, manifest)
    return replace(spec, outputs=spec.outputs.changed(positive=positive_class(config, spec)))


def _require_measured(config: RunConfig, spec: TaskSpec, val_rows: int) -> None:
    """Refuse now a metric that training would not measure."""
    measured = [f"train_{name}" for name in ("loss", *spec.step_use.trained)]
    measured += [f"val_{name}" for name in possible_metrics(spec)]
    for name, setting in config.named_metrics.items():
        if name not in measured:
            fault = "can never be met" if setting.startswith("require") else "cannot be measured"
            raise UsageError(
                f"{setting} {fault}, because this run measures only {', '.join(measured)}."
                f"{_why_unmeasured(name, spec) or did_you_mean(name, measured)}"
            )
    for name in filter(config.named_metrics.get, map(metric_names.full_name, metric_names.OF_RANKING)):
        if spec.validates_one_class:
            raise UsageError(f"{name} needs two classes, and the rows that validate have one. Give val_data with both.")
        if 4 * val_rows * len(spec.classes) > _MOST_PROBABILITY_BYTES:
            size = f"{val_rows:,} rows and {len(spec.classes):,} classes"
            raise UsageError(f"{name} over {size} would take over 1 GB. Use f1.")


def _require_no_lost_class(config: RunConfig, dataset: Location, manifest: Manifest) -> None:
    """Of two classes, some metrics are about the positive one. A third with no rows would make them means."""
    empty = manifest.empty_classes
    if manifest.version == 1 or not empty or len(manifest.classes) - len(empty) != 2:
        return
    for name, setting in config.named_metrics.items():
        if metric_names.short_name(name) in metric_names.OF_ONE_OF_TWO:
            raise UsageError(
                f"{setting} would be a mean over the classes, because {dataset} still has the class {empty[0]}, "
                "with no rows. Prepare it anew with --overwrite."
            )


def _why_unmeasured(name: str, spec: TaskSpec) -> str:
    short = metric_names.short_name(name)
    if short in metric_names.BUILT_IN and not spec.outputs.are_explained:
        return " Training does not draw the model's outputs towards a label, so they are taken to predict none."
    if short in metric_names.OF_NUMBERS and spec.classes and not (spec.own or spec.schema.is_one_image):
        return " For a regression, set data.task=regression."
    return ""
