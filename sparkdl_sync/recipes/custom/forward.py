"""Reads from the parameters of a user's `forward` how it wants its features, and calls it so."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.console import some
from sparkdl_sync.engine.optim.built_in import BATCH_NORMS
from sparkdl_sync.engine.task import call_model
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats.model_card import ModelCall
from sparkdl_sync.torch_private import tensors_in

_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def required_arguments(model: nn.Module) -> list[str]:
    """Name the arguments that `forward` cannot do without."""
    return [each.name for each in _parameters(model) if each.kind in _BY_NAME and each.default is each.empty]


def has_embeddings(model: nn.Module) -> bool:
    """Tell whether a model looks anything up by an id."""
    return any(isinstance(layer, (nn.Embedding, nn.EmbeddingBag)) for layer in model.modules())


def call_for(model: nn.Module, schema: Schema, *, has_transform: bool) -> ModelCall:
    """Match a dict of features with the arguments of `forward`. A transform may make others of them."""
    if schema.layout != "named":
        return ModelCall()
    parameters = _parameters(model)
    taken = [each.name for each in parameters if each.kind in _BY_NAME]
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters)
    names = [feature.name for feature in schema.features]
    arrays = [feature.name for feature in schema.features if feature.shape and feature.kind != "sparse"]
    masks = tuple(name for name in arrays if f"{name}_mask" in taken and f"{name}_mask" not in names)
    if has_transform and not schema.image:
        return ModelCall(masks)
    if [feature.kind for feature in schema.features] == ["text"] and names[0] not in taken and "input_ids" in taken:
        return ModelCall(is_positional=True)  # A Hugging Face model would take any name, and ignore it.
    unknown = [] if takes_any else [name for name in names if name not in taken]
    if unknown and len(names) == 1 and len(required_arguments(model)) <= 1:
        return ModelCall(is_positional=True)
    given = [*names, *(f"{name}_mask" for name in masks)]
    if unknown or not set(required_arguments(model)) <= set(given):
        raise UsageError(
            f"The features are called {some(names, 20)}, and {type(model).__name__}.forward takes "
            f"{some(taken, 20) or 'none'}. Give each feature the name of its argument."
        )
    return ModelCall(masks)


def masks_for_step(schema: Schema) -> ModelCall:
    """Give a step the mask of every feature that is padded."""
    names = [feature.name for feature in schema.features]
    ragged = [feature.name for feature in schema.features if feature.is_ragged and schema.layout == "named"]
    return ModelCall(tuple(name for name in ragged if f"{name}_mask" not in names))


def with_part_of_batch(model: nn.Module, call: ModelCall, names: Sequence[str]) -> ModelCall:
    """Choose what `forward` gets of a step's dict: the features that it names, or else the first."""
    parameters = _parameters(model)
    by_name = [each.name for each in parameters if each.kind in _BY_NAME]
    required = required_arguments(model)
    if not by_name and any(each.kind == each.VAR_KEYWORD for each in parameters):
        return replace(call, taken=tuple(names))
    # A Hugging Face model takes labels only to compute a loss.
    taken = [name for name in names if name in required or (name in by_name and name != "labels")]
    if not by_name or (by_name[0] not in taken and len(required) <= 1 and names[0] not in taken):
        return replace(call, taken=(names[0],), is_positional=True)
    return replace(call, taken=tuple(taken))


def apply_model(call: ModelCall, model: nn.Module, inputs: Any) -> Any:
    """Call a user's model on a batch's inputs."""
    if call.taken is not None and isinstance(inputs, Mapping):
        inputs = inputs[call.taken[0]] if call.is_positional else {name: inputs[name] for name in call.taken}
    spare_batch_norms(model, tensors_in(inputs)[0].shape[0])
    return call_model(model, inputs)


def spare_batch_norms(model: nn.Module, rows: int) -> None:
    """An epoch can end on one row, in which batch norm would find no variance. It then uses its running one."""
    if rows == 1:
        for module in model.modules():
            if isinstance(module, BATCH_NORMS):
                module.eval()


def _parameters(model: nn.Module) -> Sequence[inspect.Parameter]:
    try:
        return list(inspect.signature(model.forward).parameters.values())
    except ValueError:  # A scripted module's has no signature.
        return [inspect.Parameter("inputs", inspect.Parameter.VAR_KEYWORD)]
