"""Loads another run's or a pretrained model's weights into a new model, which may have other classes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import safetensors.torch
from torch import Tensor, nn

from sparkdl_sync.errors import UsageError
from sparkdl_sync.runs.start_weights import StartWeights


def adopt(model: nn.Module, weights: StartWeights, classes: Sequence[str], head: str) -> list[str]:
    """Load the weights, and give the classes that keep theirs. The rest of the last layer stays as it was made.

    `head` is the name of the last layer, or empty if that is not known.
    """
    try:
        stored = safetensors.torch.load(weights.file.read())
    except safetensors.SafetensorError as error:
        raise UsageError(f"{weights.file} is damaged ({error}). Give init_from other weights.") from None
    given = {name.removeprefix("model/"): tensor for name, tensor in stored.items()}
    if weights.frozen:
        # A parameter with several names is stored under one, so these go through the model.
        model.load_state_dict(safetensors.torch.load(weights.frozen.read()), strict=False)
        frozen = {name for name, each in model.named_parameters(remove_duplicate=False) if not each.requires_grad}
        given = {name: tensor for name, tensor in model.state_dict().items() if name in frozen} | given
    own = model.state_dict()
    layer = head or _last_layer(own, len(classes))
    in_head = [name for name in own if layer is not None and _is_within(name, layer)]
    misfits = [name for name in own if name not in given or given[name].shape != own[name].shape]
    if body := [name for name in misfits if name not in in_head]:
        raise UsageError(f"The weights do not fit this model, at {body[0]}. Set model to its architecture.")
    if not in_head or (not misfits and weights.classes in (None, tuple(classes))):
        model.load_state_dict({name: given[name] for name in own})
        return list(classes)

    old_rows = {name: row for row, name in enumerate(weights.classes or ())}
    if not all(name in given and _has_rows(given[name], len(old_rows), like=own[name]) for name in in_head):
        old_rows = {}
    for name in in_head:
        merged = own[name].clone()
        for row, kept in enumerate(classes):
            if kept in old_rows:
                merged[row] = given[name][old_rows[kept]]
        given[name] = merged
    model.load_state_dict({name: given[name] for name in own})
    return [name for name in classes if name in old_rows]


def _last_layer(own: Mapping[str, Tensor], classes: int) -> str | None:
    """Find the last layer of a user's model that has a row for each class."""
    names = [name for name, tensor in own.items() if tensor.ndim > 1 and len(tensor) == classes]
    return names[-1].rpartition(".")[0] if names else None


def _is_within(name: str, layer: str) -> bool:
    return name.startswith(f"{layer}.") if layer else "." not in name


def _has_rows(tensor: Tensor, rows: int, like: Tensor) -> bool:
    return tensor.shape == (rows, *like.shape[1:])
