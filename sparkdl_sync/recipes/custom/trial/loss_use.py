"""Finds out how a user's loss is to be called, and whether its micro-batches add up to the whole step."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.formats.model_card import LossUse
from sparkdl_sync.recipes.custom.loss import OwnLoss
from sparkdl_sync.recipes.custom.weighted_means import WeightedMeans
from sparkdl_sync.tasks.outputs import main_output, math_of
from sparkdl_sync.tasks.spec import TaskSpec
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
    means = WeightedMeans()

    def accepts(outputs: Any) -> bool:
        try:
            with means:
                loss(outputs, targets)
        except Exception:
            return False
        return True

    # torch's own losses take only a tensor, though a Hugging Face model returns more.
    several = [outputs for outputs in returned if not isinstance(outputs, Tensor)]
    takes_all = bool(several) and all(map(accepts, several))
    if not takes_all:
        accepts(main_output(returned[-1]))
    return LossUse(takes_all, weighs_rows=means.weight is not None, ignored_label=ignored)


def loss_warnings(config: RunConfig, spec: TaskSpec, returned: Any, labels: Tensor) -> Iterator[str]:
    """Name what the step does differently from plain torch. There are more `labels` than `returned` has rows."""
    assert spec.own is not None
    function = spec.own.loss
    tensors = tensors_in(vars(returned) if dataclasses.is_dataclass(returned) else returned)
    if len(tensors) > 1 and not spec.loss_use.takes_all_outputs:
        yield (
            "The model returns several tensors, and the loss takes only the logits or the first, so the others are "
            "not trained. To train them, give a loss= that takes all that the model returns."
        )
    if getattr(function, "reduction", "") == "sum":
        yield "The loss sums over its rows, and the sum is divided by batch_size. Scale lr to make up for that."
    elif function is not None and config.batch_size > config.micro_batch:
        loss = OwnLoss(function, math_of(spec.outputs), spec.loss_use)
        if not _adds_up(loss, returned if spec.loss_use.takes_all_outputs else main_output(returned), labels):
            yield (
                f"The loss is not a mean over its rows, so its values on micro-batches of {config.micro_batch} are "
                f"averaged, in validation too. To compute it on the whole step, set micro_batch={config.batch_size}."
            )


def _adds_up(loss: OwnLoss, returned: Any, labels: Tensor) -> bool:
    """Compare the loss of made-up outputs with what the step makes of two uneven parts of them."""
    rows = len(main_output(returned))
    generator = torch.Generator().manual_seed(0)

    def has_rows(tensor: Tensor, count: int) -> bool:
        return tensor.ndim > 0 and len(tensor) == count

    def made_up(tensor: Tensor) -> Tensor:
        """A new model gives every row much the same loss. These values suit logits and probabilities alike."""
        if not has_rows(tensor, rows) or not tensor.is_floating_point():
            return tensor
        return torch.rand(len(labels), *tensor.shape[1:], generator=generator) * 0.9 + 0.05

    def summed(span: slice) -> tuple[Tensor, Tensor | int]:
        part = map_tensors(lambda tensor: tensor[span] if has_rows(tensor, len(labels)) else tensor, outputs)
        total, weight, _ = loss(part, labels[span])
        return total, len(labels[span]) if weight is None else weight

    cut = len(labels) // 3
    try:
        outputs = map_tensors(made_up, returned)
        whole, first, second = map(summed, (slice(None), slice(cut), slice(cut, None)))
    except Exception:  # The loss needs outputs of a kind that we cannot make up.
        return True
    combined = (first[0] + second[0]) / (first[1] + second[1])
    return not whole[0].isfinite() or torch.allclose(combined, whole[0] / whole[1], rtol=1e-4, atol=1e-7)
