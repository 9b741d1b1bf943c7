"""Finds the rows on which a user's model or transform raises, so that the others are still scored."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from sparkdl_sync.errors import SparkdlError
from sparkdl_sync.formats.model_card import MODEL_RAISED

T = TypeVar("T")
_MOST_CHARACTERS = 300
# These say nothing about a row, and after some of them the process cannot use its GPU again.
_MACHINE_FAULT = re.compile(
    r"CUDA (driver )?error|CUBLAS_STATUS|CUDNN_STATUS|out of memory|can(not|'t) allocate memory|std::bad_alloc", re.I
)
_LOOKUPS = (nn.Embedding.forward, nn.EmbeddingBag.forward)


def apply_by_halves(apply: Callable[[Sequence[Any]], Sequence[T]], rows: Sequence[Any]) -> list[T | Exception]:
    """Give each row's result, or the exception that it causes. A batch that raises is tried again in halves."""
    try:
        return list(apply(rows))
    except Exception as error:
        _raise_if_fatal(error)
    if len(rows) > 1:
        middle = len(rows) // 2
        return apply_by_halves(apply, rows[:middle]) + apply_by_halves(apply, rows[middle:])
    try:
        # A model that squeezes its output fails on any batch of one, so the row is judged as a pair.
        return [apply([rows[0], rows[0]])[0]]
    except Exception as error:
        _raise_if_fatal(error)
        return [error.with_traceback(None)]  # Its frames would keep the batch's tensors alive.


def reason(error: Exception) -> str:
    """Give the text for a row's `error` column."""
    return f"{MODEL_RAISED}{type(error).__name__}: {' '.join(str(error).split())[:_MOST_CHARACTERS]}"


def check_lookups(model: nn.Module) -> None:
    """Make the model's embeddings check their ids first.

    On a GPU an id past the end is a device-side assert, after which every row in that process would fail.
    """
    for module in model.modules():
        # A subclass with a forward of its own may fold ids into range.
        if type(module).forward in _LOOKUPS:
            module.register_forward_pre_hook(_require_known_ids, with_kwargs=True)


def _require_known_ids(module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    ids = arguments[0] if arguments else keywords["input"]
    if ids.is_nested:
        return
    rows = module.num_embeddings
    is_unknown = (ids < 0) | (ids >= rows)
    if is_unknown.any():
        raise IndexError(f"the id {ids[is_unknown][0].item()} is not in an embedding of the ids 0 to {rows - 1}")


def _raise_if_fatal(error: Exception) -> None:
    if "device-side assert" in str(error):
        raise SparkdlError(
            "A row made the model fail inside a GPU kernel, most often by an index that is out of range, and the "
            "process cannot use its GPU after that. Score on CPUs to find the row, or check the index in forward()."
        ) from error
    if isinstance(error, (MemoryError, torch.cuda.OutOfMemoryError)) or _MACHINE_FAULT.search(str(error)):
        raise error
