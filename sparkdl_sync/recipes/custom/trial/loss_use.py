"""Finds out how a user's loss is to be called."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from sparkdl_sync.formats.model_card import LossUse
from sparkdl_sync.recipes.custom.trial.crossings import Crossings
from sparkdl_sync.recipes.custom.weighted_means import WeightedMeans
from sparkdl_sync.tasks.outputs import main_output
from sparkdl_sync.torch_private import map_tensors, tensors_in


def ignored_label(loss: Callable[..., Any] | None, returned: Any) -> int | None:
    """Give the `ignore_index` of the cross-entropy within a loss, if there is one."""
    if loss is None:
        return None
    outputs = main_output(returned)
    means = WeightedMeans()
    for given in (returned, outputs):
        # A loss for numbers, or for another form of outputs, fails on these.
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"), means:
            loss(given, torch.zeros(len(outputs), *outputs.shape[2:], dtype=torch.int64))
    return means.ignored_label


def loss_use(loss: Callable[..., Any] | None, returned: list[Any], targets: Tensor, ignored: int | None) -> LossUse:
    """Try a loss on what the model `returned` for the same rows, in evaluation and in training."""
    if loss is None:
        return LossUse()
    main = main_output(returned[-1])
    # torch's own losses take only a tensor, though a Hugging Face model returns more.
    several = [outputs for outputs in returned if not isinstance(outputs, Tensor)]
    # A loss may squeeze the outputs, for labels as a DataLoader would give them.
    forms = [targets, targets.flatten()] if targets.shape[1:] == (1,) else [targets]
    for given in filter(None, [several, [main]]):
        for labels in forms:
            calls = [called(loss, outputs, labels) for outputs in given]
            if all(calls):
                return LossUse(
                    given is several, labels is not targets, weighs_rows=calls[-1] == "weighs", ignored_label=ignored
                )
    return LossUse(ignored_label=ignored)


def called(loss: Callable[..., Any], returned: Any, labels: Tensor) -> Literal["weighs", "works"] | None:
    """Tell whether a loss works on labels in their shape, without comparing each with every row's outputs."""
    leaves = map_tensors(lambda tensor: tensor.detach().requires_grad_(tensor.is_floating_point()), returned)
    crossings = Crossings(len(labels))
    means = WeightedMeans()
    try:
        with warnings.catch_warnings(action="ignore"), torch.enable_grad(), crossings, means:
            value = loss(map_tensors(Tensor.clone, leaves), labels)
    except Exception:
        return None
    if crossings.slip:
        return None
    return "weighs" if means.weight is not None or isinstance(value, Mapping) else "works"


def untrained_outputs(use: LossUse, returned: Any) -> Iterator[str]:
    tensors = tensors_in(vars(returned) if dataclasses.is_dataclass(returned) else returned)
    if len(tensors) > 1 and not use.takes_all_outputs:
        yield (
            "The model returns several tensors, and the loss takes only the logits or the first, so the others are "
            "not trained. To train them, give a loss= that takes all that the model returns."
        )
