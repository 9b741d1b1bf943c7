"""Checks, before training, that the model of `require.no_worse_than` can be measured on today's rows."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.columns.text import TOKENIZER
from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.console import some
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats import model_files
from sparkdl_sync.formats.model_card import LossUse
from sparkdl_sync.runs.events import read_events
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import locate
from sparkdl_sync.tasks.measured import possible_metrics
from sparkdl_sync.tasks.spec import TaskSpec

if TYPE_CHECKING:
    from sparkdl_sync.serving.comparison import Rival


def earlier_run(config: RunConfig, run: RunFolder) -> RunFolder | None:
    """Give the run to compare with, if there is one. This imports no torch."""
    if config.require.no_worse_than is None:
        return None
    other = RunFolder(locate(config.require.no_worse_than))
    other.require_started()
    if other.root.resolved() == run.root.resolved():
        raise UsageError("require.no_worse_than names this run itself. Give an earlier one, or latest:FOLDER.")
    if not model_files.has_model(other.model):
        raise UsageError(f"require.no_worse_than={other.root} has no exported model. Give latest:FOLDER.")
    return other


def rival_of(config: RunConfig, spec: TaskSpec, stored: Schema, run: RunFolder) -> Rival | None:
    """`stored` is the schema of today's dataset."""
    other = earlier_run(config, run)
    if other is None:
        return None
    from sparkdl_sync.serving.comparison import Rival
    from sparkdl_sync.serving.export import read_exported, spec_of
    from sparkdl_sync.serving.large_models import for_executors

    exported = read_exported(other.model)
    theirs = spec_of(exported)
    if theirs.own and spec.own:
        own = replace(spec.own, model=theirs.own.model, transform=theirs.own.transform, val_transform=None)
        theirs = replace(
            theirs, own=own, loss_use=spec.loss_use, step_use=spec.step_use, whole_metrics=spec.whole_metrics
        )
    else:
        theirs = replace(theirs, loss_use=LossUse())
    if spec.outputs.positive_class in theirs.classes and len(theirs.classes) == 2:
        theirs = replace(theirs, outputs=theirs.outputs.changed(positive=spec.outputs.positive_class))
    theirs = replace(theirs, schema=_reading(theirs.schema, stored))
    _require_comparable(config, spec, theirs, stored, other)
    measuring = {name: getattr(config, name) for name in ("best", "metrics", "micro_batch", "text")}
    their_config = other.config().model_copy(update=measuring | {"mixup": 0, "cutmix": 0, "label_smoothing": 0})
    had_learned = any(event.get("has_learned") for event in read_events(other.events_file))
    return Rival(
        str(other.root),
        for_executors(exported, other.model),
        their_config,
        theirs,
        had_learned,
        exported.card.metrics.get("val_top1", 0),
    )


def _reading(theirs: Schema, today: Schema) -> Schema:
    """Give the earlier model's rules, for today's columns and weights."""
    if theirs.is_one_image and today.is_one_image and theirs.label and today.label:
        label = theirs.label.with_sources(today.label.sources)
        theirs = theirs.with_sources(today.features[0].sources).changed(label=label)
    return theirs.changed(weight=today.weight, has_ids=False)


def _require_comparable(config: RunConfig, ours: TaskSpec, theirs: TaskSpec, stored: Schema, other: RunFolder) -> None:
    labels = [spec.schema.label and spec.schema.label.source for spec in (ours, theirs)]
    goal = (config.best_metric or "val_loss").removeprefix("val_")
    if labels[0] != labels[1] or bool(ours.classes) != bool(theirs.classes):
        fault = "predicts something else. Give the same label"
    elif missing := [source for source in theirs.schema.sources if source not in stored.sources]:
        fault = f"reads {some(missing)}, which this run's data lacks. Keep those columns"
    elif goal not in possible_metrics(theirs) or (goal == "loss" and ours.has_own_loss != theirs.has_own_loss):
        fault = f"cannot be given this run's val_{goal}. Name a built-in metric in best"
    elif theirs.schema.is_chat and theirs.files[TOKENIZER] != ours.files.get(TOKENIZER):
        fault = "has another tokenizer, so its loss is of other tokens. Give the same model"
    elif not (theirs.outputs.are_explained or theirs.has_own_loss or theirs.schema.is_chat):
        fault = "can be measured only by its own loss. Give the same step"
    else:
        return
    raise UsageError(f"require.no_worse_than={other.root} {fault}, or train once without that requirement.")
