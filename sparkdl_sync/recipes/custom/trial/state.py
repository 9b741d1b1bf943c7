"""Finds state in a user's parts that depends on which rows a worker happened to see."""

from __future__ import annotations

import contextlib
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparkdl_sync.console import some
from sparkdl_sync.engine.buffers import unchanged_buffers
from sparkdl_sync.engine.deferred import in_memory_order
from sparkdl_sync.recipes.custom.trial.probe import Fault, Finding
from sparkdl_sync.tasks.spec import OwnParts

_DEPENDS = "The result would depend on the number of workers and on resumes."
# These keep means, which the step combines as their authors would expect.
_TORCHS_OWN = ("torch.nn.modules.", "torch.nn.utils.")
_DEEPEST = 3
_STATE = "state"


def state_findings(parts: OwnParts, training_loss: Callable[[], Tensor]) -> Iterator[Finding]:
    """Run the same training pass twice, and compare what the two leave behind.

    An attribute that only keeps a pass's results is the same after both, and so is not taken for state.
    """
    model = parts.model
    parameters = _digests(model.named_parameters())
    buffers = _digests(model.named_buffers())
    with unchanged_buffers(model):
        first_loss = training_loss()
        changed_buffers = _changed(buffers, _digests(model.named_buffers()))
    attributes = _digests(_attributes(parts))
    second_loss = training_loss()

    written = _changed(parameters, _digests(model.named_parameters()))
    written += [f"{name}.weight" for name, layer in model.named_modules() if _renormalises(layer)]
    evolving = _changed(attributes, _digests(_attributes(parts)))
    if written := written or _constrained(model, training_loss):
        yield Fault(
            f"The forward pass writes to the parameter {some(list(dict.fromkeys(written)))}, and that is not shared "
            f"between workers. {_DEPENDS} Keep such state in a buffer, and constrain a weight by torch's parametrize.",
            _STATE,
        )
    is_repeated = torch.allclose(first_loss, second_loss, rtol=1e-5, atol=0, equal_nan=True)
    # A list that only grows is a log, unless the loss shows otherwise.
    if counters := [name for name in evolving if not (is_repeated and isinstance(attributes.get(name), list))]:
        yield Fault(
            f"Every pass changes {some(counters)}, which is neither saved nor shared between workers. "
            "If the loss depends on it, so does the result on workers and resumes. Keep it in a buffer of the model.",
            _STATE,
        )
    elif not written and not is_repeated:
        yield Fault(
            f"Two passes over the same rows, with the same seed, gave different losses. {_DEPENDS} Keep state in "
            "the model's buffers, and draw from the global generators of torch, numpy or random.",
            _STATE,
        )
    after = dict(model.named_buffers())
    if resized := [name for name in changed_buffers if name not in buffers or after[name].shape != buffers[name][0]]:
        yield Fault(
            f"Training creates or resizes the buffer {some(resized)}, so it cannot be combined. {_DEPENDS}", _STATE
        )
    if own := [name for name in changed_buffers if name not in resized and not is_torchs(model, name)]:
        yield (
            f"Training changes the buffer {some(own)}. Each step applies the mean of its micro-batches' changes, "
            "so a count or a sum grows by one micro-batch's share."
        )


def _constrained(model: nn.Module, training_loss: Callable[[], Tensor]) -> list[str]:
    """Name the weights that a pass would clamp or rescale, once a step has moved them. A mask leaves its zeros be."""
    named = model.named_parameters()
    trained = {name: each for name, each in named if each.requires_grad and not nn.parameter.is_lazy(each)}
    for parameter in trained.values():
        parameter.mul_(-2)
    before = _digests(iter(trained.items()))
    with contextlib.suppress(Exception), unchanged_buffers(model):  # It may not bear such weights.
        training_loss()
    written = _changed(before, _digests(iter(trained.items())))
    for parameter in trained.values():
        parameter.div_(-2)
    return written


def _renormalises(layer: nn.Module) -> bool:
    """Say whether a layer rescales the rows that it looks up, which a few rows may not show."""
    return isinstance(layer, (nn.Embedding, nn.EmbeddingBag)) and layer.max_norm is not None


def is_torchs(model: nn.Module, buffer: str) -> bool:
    """Tell whether torch's own code keeps a buffer."""
    owner = model.get_submodule(buffer.rpartition(".")[0])
    is_statistic = buffer.endswith(("running_mean", "running_var", "num_batches_tracked"))
    return type(owner).__module__.startswith(_TORCHS_OWN) or (is_statistic and hasattr(owner, "track_running_stats"))


def _attributes(parts: OwnParts) -> Iterator[tuple[str, Any]]:
    """Yield what the parts hold besides the model's parameters and buffers."""
    for part in ("model", "loss", "step", "transform"):
        thing = getattr(parts, part)
        holders = thing.named_modules(prefix=part) if isinstance(thing, nn.Module) else [(part, thing)]
        for path, holder in holders:
            for name, value in getattr(holder, "__dict__", {}).items():
                if name not in ("_parameters", "_buffers", "_modules"):
                    yield f"{path}.{name}", value
        if isinstance(thing, nn.Module) and part != "model":
            yield from thing.named_buffers(prefix=part)


def _digests(named: Iterator[tuple[str, Any]]) -> dict[str, Any]:
    return {name: _digest(value, _DEEPEST) for name, value in named}


def _digest(value: Any, depth: int) -> Any:
    """Reduce a value to something small that changes when it does. Objects of other kinds count as unchanging."""
    if isinstance(value, Tensor) and value.layout == torch.strided and not nn.parameter.is_lazy(value):
        return value.shape, zlib.crc32(in_memory_order(value.contiguous()).view(torch.uint8).numpy().data)
    if isinstance(value, (np.ndarray, np.generic)):
        return zlib.crc32(value.tobytes())
    if isinstance(value, (bool, int, float, str)):
        return repr(value)
    if isinstance(value, (dict, list, tuple, set, deque)) and depth:
        return [_digest(item, depth - 1) for item in (value.values() if isinstance(value, dict) else value)]
    return None


def _changed(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    return [name for name, digest in after.items() if digest != before.get(name)]
