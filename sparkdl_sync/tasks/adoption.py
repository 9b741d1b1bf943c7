"""Loads another run's or a pretrained model's weights into a new model, which may have other classes and categories."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparkdl_sync.columns.classes import ClassColumn
from sparkdl_sync.columns.column import Column
from sparkdl_sync.console import some
from sparkdl_sync.engine import tensor_files
from sparkdl_sync.engine.deferred import Deferred
from sparkdl_sync.engine.randomness import kept_randomness
from sparkdl_sync.errors import UsageError
from sparkdl_sync.runs.start_weights import StartWeights
from sparkdl_sync.tasks.spec import TaskSpec
from sparkdl_sync.torch_private import tensors_in

# The tensors that have an entry for each output, with the axis along which they do.
Head = dict[str, int]
# The rows that a feature's embedding had, and has now.
Growth = Collection[tuple[int, int]]


def adopt(
    model: nn.Module,
    weights: StartWeights,
    spec: TaskSpec,
    layer: str,
    grown: Growth = (),
    apply: Callable[[nn.Module], Any] | None = None,
) -> list[str]:
    """Load the weights, and give the classes that keep theirs.

    `layer` is the name of the last layer. If that is not known, `apply` runs the model on some rows to find it.
    """
    given = _read(weights, model)
    own = model.state_dict()
    if missing := [name for name in own if name not in given and not name.startswith(f"{layer}.")]:
        raise UsageError(f"The weights do not fit this model, at {missing[0]}. Set model to its architecture.")
    classes = spec.classes
    old = weights.classes
    width = 1 if spec.outputs.kind == "binary" else spec.output_count
    given |= {name: _grown(given[name], table, grown) for name, table in embeddings(model).items() if name in given}
    resized = _resized_head(own, given, width, old)
    head = resized | {
        name: 0 for name, tensor in own.items() if name.startswith(f"{layer}.") and tensor.shape[:1] == (width,)
    }
    body = {name: _grown(given.get(name, own[name]), own[name], grown) for name in own if name not in head}
    if misfits := [name for name in body if body[name].shape != own[name].shape]:
        advice = "give each category an embedding of its own, with `sizes[name]` rows and a fixed width"
        raise UsageError(
            f"The weights do not fit this model, at {misfits[0]}. Set model to its architecture"
            + (f"; and, as categories come and go, {advice}." if grown else ".")
        )
    fits = all(name in given and given[name].shape == own[name].shape for name in head)
    if fits and old in (None, classes):
        model.load_state_dict(body | {name: given[name] for name in head})
        return list(classes)

    rows = old_rows(spec.schema.label, classes, old or ())
    kept = [name for name, row in zip(classes, rows, strict=True) if row is not None]
    if not head and apply and classes and not spec.call.fault:
        if any(isinstance(tensor, Deferred) for tensor in own.values()):
            raise UsageError(
                "The classes have changed, and with shard=all the layer that gives them cannot be looked for. "
                "Keep the classes' names, or take the first step with shard=optimizer and max_steps=1."
            )
        own = copy.deepcopy(own)  # Loading writes into these tensors.
        model.load_state_dict(body)
        head = _head_by_behaviour(model, width, apply)
    if not head and any(old_row not in (None, row) for row, old_row in enumerate(rows)):
        raise UsageError(
            f"The classes were {some(old or ())}, and are now {some(classes)}. No one layer of the model gives its "
            "outputs, so their weights cannot be moved. Keep the classes' names, or train without init_from."
        )
    for name, axis in head.items():
        body[name] = (
            _rearranged(given[name], axis, rows, len(old or ()), width) if kept and name in given else own[name]
        )
    model.load_state_dict(body)
    return kept


def embeddings(model: nn.Module) -> dict[str, Tensor]:
    """Give the tables of a model's embeddings, by their names in its state dict."""
    layers = model.named_modules(remove_duplicate=False)
    return {f"{name}.weight": each.weight for name, each in layers if isinstance(each, nn.Embedding | nn.EmbeddingBag)}


def old_rows(label: Column | None, classes: Sequence[str], old: Sequence[str]) -> list[int | None]:
    """Give each class's place among the old ones, in whichever spelling it had there."""
    key = label.key if isinstance(label, ClassColumn) else str
    by_name = {name: row for row, name in enumerate(old)}
    by_key = {key(name): row for name, row in by_name.items()}
    return [by_name.get(name, by_key.get(key(name))) for name in classes]


def _read(weights: StartWeights, model: nn.Module) -> dict[str, Tensor]:
    given: dict[str, Tensor] = {}
    for file in weights.parts or [weights.file]:
        try:
            given |= {name.removeprefix("model/"): tensor for name, tensor in tensor_files.read(file).items()}
        except tensor_files.DamagedError as error:
            raise UsageError(f"{file} is damaged ({error}). Give init_from other weights.") from None
    # A frozen parameter with several names is stored under one.
    parameters = dict(model.named_parameters(remove_duplicate=False))
    shared = {id(parameters[name]): tensor for name, tensor in given.items() if name in parameters}
    return {name: shared[id(each)] for name, each in parameters.items() if id(each) in shared} | given


def _grown(tensor: Tensor, like: Tensor, grown: Growth) -> Tensor:
    """Add entries for a feature's new values. They start as index 0, which is what they were until now."""
    axis = _other_axis(tensor, like)
    if axis is None:
        return tensor
    before = tensor.shape[axis]
    after = like.shape[axis]
    has_spare_row = axis == 0 and (before - 1, after - 1) in grown
    if (before, after) not in grown and not has_spare_row:
        return tensor
    return torch.cat([tensor, tensor.narrow(axis, 0, 1).repeat_interleave(after - before, axis)], axis)


def _other_axis(tensor: Tensor, like: Tensor) -> int | None:
    """Give the axis in which two tensors differ, if there is only one."""
    if tensor.ndim != like.ndim:
        return None
    axes = [axis for axis in range(like.ndim) if tensor.shape[axis] != like.shape[axis]]
    return axes[0] if len(axes) == 1 else None


def _resized_head(
    own: Mapping[str, Tensor], given: Mapping[str, Tensor], width: int, old: Sequence[str] | None
) -> Head:
    """Find the tensors whose shapes have changed as the number of outputs has."""
    axes = {name: _other_axis(given[name], own[name]) for name in own if name in given}
    head = {name: axis for name, axis in axes.items() if axis is not None and own[name].shape[axis] == width}
    if old:
        widths = (1, 2) if len(old) == 2 else (len(old),)
        return {name: axis for name, axis in head.items() if given[name].shape[axis] in widths}
    return head if len({name.rpartition(".")[0] for name in head}) == 1 else {}


@torch.no_grad()
def _head_by_behaviour(model: nn.Module, width: int, apply: Callable[[nn.Module], Any]) -> Head:
    """Find the layer whose rows move the model's outputs with them, or whose negation turns its only output round."""
    modes = {part: part.training for part in model.modules()}
    state = model.state_dict()

    def outputs() -> list[Tensor]:
        with kept_randomness():
            return [each.double() for each in tensors_in(apply(model)) if each.is_floating_point()]

    def follows(before: Tensor, after: Tensor) -> bool:
        if width > 1:
            expected = [before.roll(1, -1)] if before.shape[-1:] == (width,) else []
        else:
            expected = [-before, 1 - before]
        return any(torch.allclose(after, each, rtol=1e-3, atol=1e-4) for each in expected)

    def move(head: Head, shift: int) -> None:
        for name, axis in head.items():
            state[name].copy_(state[name].roll(shift, axis) if width > 1 else -state[name])

    model.eval()
    try:
        before = outputs()
        for head in _layers(state, width):
            move(head, 1)
            after = outputs()
            move(head, -1)
            if any(map(follows, before, after)):
                return head
        return {}
    finally:
        for part, mode in modes.items():
            part.training = mode


def _layers(state: Mapping[str, Tensor], width: int) -> Iterator[Head]:
    """List, from the last, each layer's tensors that have so many entries along their first axis, or their last."""
    for layer in reversed(dict.fromkeys(name.rpartition(".")[0] for name in state)):
        tensors = {name: each for name, each in state.items() if name.rpartition(".")[0] == layer and each.ndim}
        for axis in (0, -1):
            if head := {name: axis for name, each in tensors.items() if each.shape[axis] == width}:
                yield head


def _rearranged(tensor: Tensor, axis: int, rows: Sequence[int | None], classes: int, width: int) -> Tensor:
    """Put a layer's entries, which were for so many classes, in the new classes' order.

    A new class gets the mean of the old, so that it is nowhere the likeliest until it has been trained.
    Where one of two classes is replaced, the new one takes over from it. One output is the difference of two.
    """
    old = tensor.movedim(axis, 0)
    if len(old) < classes:
        old = torch.cat([-old / 2, old / 2])
    known = [row for row in rows if row is not None]
    unknown = old[1 - known[0]] if len(old) == len(rows) == 2 else old.mean(0)
    new = torch.stack([unknown if row is None else old[row] for row in rows])
    return (new if len(new) == width else new[1:] - new[:1]).movedim(0, axis)
