"""Puts a run's task together from its settings, its dataset and a user's own parts."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from sparkdl_sync.columns.encoder import Loading, Transforms
from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.dataset.loader import Loader
from sparkdl_sync.engine.dropout import dropouts
from sparkdl_sync.engine.optim import built_in
from sparkdl_sync.engine.task import Mixing, Task, call_model
from sparkdl_sync.formats.encoding_files import TRANSFORMER
from sparkdl_sync.recipes.custom.forward import apply_model
from sparkdl_sync.recipes.custom.objective import build_objective
from sparkdl_sync.recipes.custom.step import left_to_the_step
from sparkdl_sync.recipes.images import models
from sparkdl_sync.recipes.tabular.tabm import TabM
from sparkdl_sync.recipes.text import model as text_model
from sparkdl_sync.tasks.mixup import CutMix, Mixup
from sparkdl_sync.tasks.spec import TaskSpec


def build_task(config: RunConfig, spec: TaskSpec, device: torch.device, label_map: Sequence[int] = ()) -> Task:
    """`label_map` turns a dataset's labels into indices of the spec's classes, where the two differ."""
    task = functools.partial(
        Task,
        make_optimizer=functools.partial(_optimizer, config, spec),
        loader=build_loader(config, spec, device, label_map),
        objective=build_objective(config, spec, device),
        mixing=_mixing(config),
        forward=left_to_the_step if spec.own and spec.own.step else forward_of(spec),
    )
    if spec.own:
        # A GPU's dropout draws other masks for a part of a tensor than for a whole one.
        may_merge = device.type == "cpu" or not dropouts(spec.own.model)
        merged = max(1, spec.merged_rows // config.micro_batch) if may_merge else 1
        return task(
            make_model=functools.partial(copy.deepcopy, spec.own.model),
            micro_batches_in_a_pass=merged,
            kept_in_eval=spec.own.kept_in_eval,
            derived_buffers=spec.derived_buffers,
        )
    if spec.domain == "images":
        return task(
            make_model=functools.partial(models.for_training, config, spec.output_count),
            is_static=spec.schema.is_image_classes,
        )
    return task(make_model=functools.partial(model_for_rows, spec))


def _mixing(config: RunConfig) -> Mixing:
    if config.cutmix:
        return CutMix(config.cutmix, config.mixup)
    return Mixup(config.mixup) if config.mixup else Mixing()


def model_for_rows(spec: TaskSpec) -> nn.Module:
    """Make the model of `tabular` or of `finetune-text`, with new weights."""
    if spec.domain == "text":
        return text_model.build(spec.files[TRANSFORMER], spec.files[spec.schema.files[0]], spec.output_count)
    return TabM.for_table(spec.schema, spec.output_count, is_softmax=spec.output_kind in ("classes", "distribution"))


def forward_of(spec: TaskSpec) -> Callable[[nn.Module, Any], Any]:
    """Choose how the model is applied to a batch's inputs."""
    if spec.own:
        return functools.partial(apply_model, spec.call)
    return functools.partial(text_model.forward, packs=spec.packs_texts) if spec.domain == "text" else call_model


def build_loader(config: RunConfig, spec: TaskSpec, device: torch.device, label_map: Sequence[int] = ()) -> Loader:
    transforms = Transforms(spec.own.transform, spec.own.scoring_transform) if spec.own else Transforms()
    loading = Loading(device, spec.files, config.image, transforms, spec.own is None, config.seed, config.micro_batch)
    return Loader.of(spec.schema, spec.call, replace(loading, label_map=label_map))


def _optimizer(config: RunConfig, spec: TaskSpec, model: nn.Module) -> Any:
    if spec.own and (own := spec.own.optimizer_for(model)):
        return own
    return built_in.build(model, config, models.head_of(model) if config.finetune.mode == "full" else "")
