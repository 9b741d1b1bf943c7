"""Which metrics a task has. No torch is imported."""

from __future__ import annotations

from sparkdl_sync.config import metric_names
from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.runs.goals import Goals
from sparkdl_sync.tasks.spec import TaskSpec


def usual_metrics(spec: TaskSpec) -> list[str]:
    """Name the metrics, besides the loss, that are measured without being asked for."""
    if spec.outputs.are_numbers or not spec.outputs.are_explained:
        return list(metric_names.OF_NUMBERS) if spec.outputs.are_numbers else []
    if spec.outputs.are_positions:
        return ["top1", "miou"] if spec.outputs.position_classes else ["top1"]
    if spec.outputs.are_flags:
        return ["f1", "top1"]
    if spec.outputs.predict_index and spec.schema.is_one_image and not spec.own:
        return ["top1", "top5"]
    is_tabular = spec.schema.layout == "table" and not spec.own
    has_auc = is_tabular and len(spec.classes) == 2 and not spec.validates_one_class
    return ["top1", *metric_names.OF_RANKING] if has_auc else ["top1"]


def possible_metrics(spec: TaskSpec) -> list[str]:
    """Name all the metrics that can be measured."""
    on_request = metric_names.OF_CLASSES if spec.outputs.classes else ()
    return list(dict.fromkeys(["loss", "count", *usual_metrics(spec), *on_request, *own_metrics(spec)]))


def own_metrics(spec: TaskSpec) -> list[str]:
    """Name a user's functions, and the values that a step logs in validation. They replace built-in namesakes."""
    return [*spec.own.metrics, *spec.step_use.validated] if spec.own else []


def goals_of(config: RunConfig, spec: TaskSpec) -> Goals:
    return Goals(config, spec.keeps_former_defaults, [*own_metrics(spec), *spec.step_use.trained])
