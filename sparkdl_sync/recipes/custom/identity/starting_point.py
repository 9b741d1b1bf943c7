"""Describes what a user's parts are before they run: the starting weights, and which of them train."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from sparkdl_sync.formats.computation import digest
from sparkdl_sync.recipes.custom.identity.plain_values import digest_of, has_values, shortened
from sparkdl_sync.recipes.custom.trial.state import is_torchs
from sparkdl_sync.runs.definition import SAMPLED_VALUES, Definition, TensorSummary
from sparkdl_sync.tasks.spec import OwnParts


def definition_of(parts: OwnParts) -> Definition:
    model = parts.model
    frozen = [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
    values: dict[str, str | None] = {
        "the frozen parameters": shortened(repr(frozen)),
        "the parts in evaluation mode": digest(repr(list(parts.kept_in_eval))),
    }
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    weights = {name: _summary(model, name, tensor) for name, tensor in tensors.items() if has_values(tensor)}
    return Definition(values=values, weights=weights)


def _summary(model: nn.Module, name: str, tensor: Tensor) -> TensorSummary:
    values = tensor.detach().flatten().float().nan_to_num(0, 0, 0)
    sample = values[:: max(1, len(values) // SAMPLED_VALUES)][:SAMPLED_VALUES].tolist()
    std, mean = torch.std_mean(values.clamp(-1e15, 1e15), correction=0)
    # So few values cannot be told from a draw by their spread. But a user's buffer holds statistics, as a rule,
    # and no draw gives round numbers.
    is_round = all(f"{value:.7g}" == f"{value:.3g}" for value in sample)
    is_small_draw = (isinstance(tensor, nn.Parameter) or is_torchs(model, name)) and not is_round
    return TensorSummary(
        digest=digest_of(tensor),
        size=len(values),
        mean=mean.item(),
        std=std.item(),
        sample=sample,
        may_be_drawn=len(values) >= SAMPLED_VALUES or is_small_draw,
    )
