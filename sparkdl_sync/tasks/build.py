"""Puts a run's task together from its settings, its dataset and a user's own parts."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.engine.optim import built_in
from sparkdl_sync.engine.task import Mixing, Task
from sparkdl_sync.errors import UsageError
from sparkdl_sync.tasks import supervised
from sparkdl_sync.tasks.encoding import ExportableEncoder, Transforms
from sparkdl_sync.tasks.images import models
from sparkdl_sync.tasks.images.encoder import ImageEncoder
from sparkdl_sync.tasks.mixup import Mixup
from sparkdl_sync.tasks.outputs import Classes, Outputs, outputs_of
from sparkdl_sync.tasks.own.loss import OwnLoss
from sparkdl_sync.tasks.spec import TaskSpec
from sparkdl_sync.tasks.supervised import Losses, Supervised
from sparkdl_sync.tasks.tables.encoder import NumberEncoder


def build_task(config: RunConfig, spec: TaskSpec, device: torch.device, label_map: Sequence[int] = ()) -> Task:
    """`label_map` turns a dataset's labels into indices of the spec's classes, where the two differ."""
    task = functools.partial(
        Task,
        make_optimizer=functools.partial(_optimizer, config, spec),
        encoder=build_encoder(config, spec, device),
        objective=build_objective(config, spec, device, label_map),
        mixing=Mixup(config.mixup) if config.mixup else Mixing(),
    )
    if spec.own:
        return task(make_model=functools.partial(copy.deepcopy, spec.own.model), forward=call_own_model)
    return task(make_model=functools.partial(models.for_training, config, len(spec.classes)), is_static=True)


def build_encoder(config: RunConfig, spec: TaskSpec, device: torch.device) -> ExportableEncoder:
    """Choose the encoder for a dataset's kind of rows."""
    transforms = Transforms(spec.own.transform, spec.own.scoring_transform) if spec.own else Transforms()
    if spec.table:
        return NumberEncoder(spec.table, transforms, device)
    return ImageEncoder(
        config.image,
        transforms,
        device,
        upright=spec.exif_orientation,
        channels_last=spec.own is None,
        seed=config.seed,
        micro_batch=config.micro_batch,
    )


def build_objective(
    config: RunConfig, spec: TaskSpec, device: torch.device, label_map: Sequence[int] = ()
) -> Supervised:
    """Choose the labels' reader, the loss and the metrics."""
    outputs = outputs_of(spec.output_kind, are_probabilities=spec.gives_probabilities, with_top5=spec.own is None)
    if spec.table:
        read_labels = supervised.table_labels(are_classes=outputs.has_classes)
    else:
        read_labels = supervised.class_numbers(label_map or range(len(spec.classes)))
    metrics = spec.own.metrics if spec.own else {}
    losses = _losses(config, spec, outputs, device)
    return Supervised(outputs, read_labels, losses, metrics, by_batch=not spec.whole_metrics)


def call_own_model(model: nn.Module, inputs: Tensor) -> Any:
    """Call a user's model. An epoch can end on one row, in which batch norm would find no variance."""
    if len(inputs) == 1:
        for module in model.modules():
            if isinstance(module, built_in.BATCH_NORMS):
                module.eval()
    return model(inputs)


def _losses(config: RunConfig, spec: TaskSpec, outputs: Outputs, device: torch.device) -> Losses:
    function = spec.own.loss if spec.own else None
    if config.label_smoothing and (function is not None or spec.output_kind != "classes"):
        raise UsageError("label_smoothing is for the default loss over several outputs. Smooth in your own loss.")
    if function is not None:
        loss = OwnLoss(function.to(device) if isinstance(function, nn.Module) else function, outputs, spec.loss_use)
        return Losses(loss, loss, spec.loss_use.weighs_rows, spec.loss_use.ignored_label)
    weights = supervised.balancing_weights(spec.class_rows, device) if config.balance and spec.class_rows else None
    in_training = Classes(label_smoothing=config.label_smoothing) if config.label_smoothing else outputs
    return Losses(supervised.usual_loss(in_training, weights), supervised.usual_loss(outputs))


def _optimizer(config: RunConfig, spec: TaskSpec, model: nn.Module) -> Any:
    if spec.own and spec.own.optimizer:
        return spec.own.optimizer(model.parameters())
    return built_in.build(model, config, models.head_of(model) if config.finetune.mode == "full" else "")
