"""Chooses a run's step, its metrics and its goal."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from sparkdl_sync.config import metric_names
from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.engine.task import Metric, Metrics, Step
from sparkdl_sync.errors import UsageError
from sparkdl_sync.recipes.custom.held_tensors import on_device
from sparkdl_sync.recipes.custom.lightning import own_step
from sparkdl_sync.recipes.custom.loss import OwnLoss
from sparkdl_sync.tasks import losses
from sparkdl_sync.tasks.losses import LossFunction, LossStep
from sparkdl_sync.tasks.measured import goals_of, own_metrics, possible_metrics, usual_metrics
from sparkdl_sync.tasks.mixup import CutMix, Mixup
from sparkdl_sync.tasks.outputs import math_of
from sparkdl_sync.tasks.spec import TaskSpec
from sparkdl_sync.tasks.supervised import LabelMetrics


def build_step(
    config: RunConfig, spec: TaskSpec, device: torch.device, forward: Callable[[nn.Module, Any], Any]
) -> Step:
    """Adapt a user's step, a user's loss or the usual loss."""
    if spec.own and spec.own.step:
        return own_step(spec, spec.own.step, device)
    ignores_positions = spec.outputs.ignored is not None and not spec.has_own_loss
    weighs_rows = spec.loss_use.weighs_rows or spec.has_weights or ignores_positions
    step = LossStep(forward, *_losses(config, spec, device), weighs_rows)
    if config.cutmix:
        return CutMix(step, config.cutmix, config.mixup)
    return Mixup(step, config.mixup) if config.mixup else step


def build_metrics(config: RunConfig, spec: TaskSpec, device: torch.device) -> Metrics:
    if spec.own and spec.own.step and not spec.outputs.are_explained:
        return Metrics()
    asked_for = [name.removeprefix("val_") for name in config.named_metrics]
    # The driver refuses a metric that does not suit the outputs, once its trial has found out what they are.
    suited = [name for name in [*asked_for, *usual_metrics(spec)] if name in possible_metrics(spec)]
    return LabelMetrics(spec, device, suited)


def goal_of(config: RunConfig, spec: TaskSpec) -> list[Metric]:
    if config.best_metric:
        # The driver refuses an unknown direction, once its trial has found out which metrics there are.
        higher_is_better = bool(goals_of(config, spec).higher_is_better(config.best_metric))
        return [Metric(metric_names.short_name(config.best_metric), higher_is_better)]
    is_former = spec.keeps_former_defaults
    if spec.own and spec.own.step:
        return [Metric("loss")]
    if spec.outputs.are_flags and not is_former:
        return [Metric("f1", higher_is_better=True), Metric("loss")]
    by_accuracy = spec.outputs.choose_class and (is_former or "top1" not in own_metrics(spec))
    return [Metric("top1", higher_is_better=True), Metric("loss")] if by_accuracy else [Metric("loss")]


def _losses(config: RunConfig, spec: TaskSpec, device: torch.device) -> tuple[LossFunction, LossFunction]:
    """Give the loss for training, and that for validation."""
    math = math_of(spec.outputs, device)
    function = spec.own.loss if spec.own else None
    if config.label_smoothing and (function is not None or not spec.outputs.take_softmax):
        raise UsageError("label_smoothing is for the default loss over several outputs. Smooth in your own loss.")
    if function is not None:
        function = on_device(function, device)
        loss = losses.with_row_weights(OwnLoss(function, math, spec.loss_use), function, math)
        return loss, loss
    weights = losses.balancing_weights(spec.class_rows, device) if config.balance and spec.class_rows else None
    training = losses.usual_loss(replace(math, class_weights=weights, label_smoothing=config.label_smoothing))
    return losses.over_members(training) if spec.has_members else training, losses.usual_loss(math)
