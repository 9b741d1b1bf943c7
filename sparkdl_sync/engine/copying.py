"""Copies a model. deepcopy alone would drop its parameters' attributes, and leave its closures with the original."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping
from types import CellType, FunctionType
from typing import Any

from torch import Tensor, nn

# nn.Parameter marks a tensor of another class so.
_TORCHS_MARK = "_is_param"


def copied(model: nn.Module, replacements: Mapping[Any, Tensor] | None = None) -> nn.Module:
    """Copy a model, with other tensors in place of some of its own."""
    attributes = [value for layer in model.modules() for value in vars(layer).values()]
    # deepcopy refuses a tensor that was computed from parameters, as hooks such as the older weight_norm keep.
    computed = [each for each in attributes if isinstance(each, Tensor) and not each.is_leaf]
    memo: dict[int, Any] = {id(each): each.detach().clone() for each in computed}
    memo |= {id(old): new for old, new in (replacements or {}).items()}
    changing = [each for each in attributes if isinstance(each, (Tensor, list, dict))]
    own = set(map(id, [*model.modules(), *model.parameters(), *model.buffers(), *changing]))
    functions = [each for each in _functions_in(attributes) if own & set(map(id, _held_by(each)))]
    memo |= {id(function): _with_new_cells(function, own) for function in functions}
    result = copy.deepcopy(model, memo)
    copies = {key: memo[key] for key in own & memo.keys()}
    for function in functions:
        _rebind(function, memo[id(function)], copies)
    for parameter in model.parameters():
        if id(parameter) in memo:
            copy_attributes(parameter, memo[id(parameter)], memo)
    return result


def copy_attributes(parameter: Tensor, other: Tensor, memo: dict[int, Any] | None = None) -> None:
    """Pass on marks such as `_no_weight_decay`, by which optimizers form their groups."""
    of_class = {_TORCHS_MARK, *getattr(type(parameter), "__annotations__", ())}
    for name in vars(parameter).keys() - vars(other).keys() - of_class:
        vars(other)[name] = copy.deepcopy(vars(parameter)[name], memo)


def _functions_in(attributes: list[Any]) -> Iterator[FunctionType]:
    """Hooks are among them, in dicts."""
    for value in attributes:
        items = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else [value]
        yield from (item for item in items if isinstance(item, FunctionType))


def _held_by(function: FunctionType) -> list[Any]:
    return [*map(_content, function.__closure__ or ()), *(function.__defaults__ or ())]


def _content(cell: CellType) -> Any:
    with contextlib.suppress(ValueError):  # It is empty.
        return cell.cell_contents


def _with_new_cells(function: FunctionType, own: set[int]) -> FunctionType:
    cells = tuple(CellType() if id(_content(cell)) in own else cell for cell in function.__closure__ or ())
    other = FunctionType(function.__code__, function.__globals__, function.__name__, None, cells)
    other.__kwdefaults__ = function.__kwdefaults__
    vars(other).update(vars(function))
    return other


def _rebind(function: FunctionType, other: FunctionType, copies: Mapping[int, Any]) -> None:
    other.__defaults__ = tuple(copies.get(id(value), value) for value in function.__defaults__ or ()) or None
    for old, new in zip(function.__closure__ or (), other.__closure__ or (), strict=True):
        if new is not old:
            new.cell_contents = copies.get(id(old.cell_contents), old.cell_contents)
