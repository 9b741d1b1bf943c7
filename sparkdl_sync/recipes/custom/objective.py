"""Chooses a run's loss and its metrics."""

from __future__ import annotations

from typing import Any

import torch

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.engine.task import Loss, Objective
from sparkdl_sync.errors import UsageError
from sparkdl_sync.recipes.custom.held_tensors import on_device
from sparkdl_sync.recipes.custom.loss import OwnLoss
from sparkdl_sync.recipes.custom.step import StepObjective
from sparkdl_sync.tasks import losses
from sparkdl_sync.tasks.losses import Losses
from sparkdl_sync.tasks.outputs import Outputs, outputs_of
from sparkdl_sync.tasks.spec import TaskSpec
from sparkdl_sync.tasks.supervised import Supervised


def build_outputs(spec: TaskSpec, device: torch.device, label_smoothing: float = 0) -> Outputs:
    """Say what a task's outputs mean."""
    return outputs_of(
        spec.output_kind,
        are_probabilities=spec.gives_probabilities,
        with_top5="top5" in spec.usual_metrics,
        label_smoothing=label_smoothing,
        label=spec.schema.label,
        device=device,
    )


def build_objective(config: RunConfig, spec: TaskSpec, device: torch.device) -> Objective:
    """Choose the loss and the metrics."""
    asked_for = [name.removeprefix("val_") for name in config.named_metrics]
    # The driver refuses a metric that does not suit the outputs, once its trial has found out what they are.
    suited = [name for name in [*asked_for, *spec.usual_metrics] if name in spec.possible_metrics]
    best = None if config.best in (None, "auto") else str(config.best).removeprefix("val_")
    has_step = spec.own is not None and spec.own.step is not None
    if has_step and spec.output_kind == "unexplained":
        return StepObjective(spec, device, None, best)
    own_losses = (
        Losses(_no_loss, _no_loss, False, spec.loss_use.ignored_label) if has_step else _losses(config, spec, device)
    )
    supervised = Supervised(spec, build_outputs(spec, device), own_losses, list(dict.fromkeys(suited)), best)
    return StepObjective(spec, device, supervised, best) if has_step else supervised


def _no_loss(returned: Any, targets: Any) -> Loss:
    """Leave the loss to a user's step."""
    return Loss(torch.zeros(()))


def _losses(config: RunConfig, spec: TaskSpec, device: torch.device) -> Losses:
    outputs = build_outputs(spec, device)
    function = spec.own.loss if spec.own else None
    if config.label_smoothing and (function is not None or spec.output_kind not in ("classes", "distribution")):
        raise UsageError("label_smoothing is for the default loss over several outputs. Smooth in your own loss.")
    if function is not None:
        function = on_device(function, device)
        loss = losses.with_row_weights(OwnLoss(function, outputs, spec.loss_use), function, outputs)
        return Losses(loss, loss, spec.loss_use.weighs_rows, spec.loss_use.ignored_label)
    weights = losses.balancing_weights(spec.class_rows, device) if config.balance and spec.class_rows else None
    training = losses.usual_loss(build_outputs(spec, device, config.label_smoothing), weights)
    return Losses(losses.over_members(training) if spec.has_members else training, losses.usual_loss(outputs))
