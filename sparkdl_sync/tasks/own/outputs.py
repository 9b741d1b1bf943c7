"""Reads what a user's model returns: a tensor, or a tuple, dict or object of several."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from sparkdl_sync.errors import UsageError


def main_output(returned: Any) -> Tensor:
    """Give the tensor that predictions come from: the one called `logits`, or else the first."""
    main = getattr(returned, "logits", returned)
    if isinstance(main, Mapping):
        main = main["logits"] if "logits" in main else list(main.values())
    if isinstance(main, (tuple, list)) and main:
        main = main[0]
    if not isinstance(main, Tensor):
        raise UsageError(
            f"The model returned a {type(returned).__name__}. Return a tensor with a row for each input, "
            "or a tuple or dict that starts with one."
        )
    return main


def tensors_in(returned: Any) -> list[Tensor]:
    parts = vars(returned) if hasattr(returned, "__dataclass_fields__") else returned
    return [leaf for leaf in pytree.tree_leaves(parts) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Tensor], returned: Any) -> Any:
    """Apply a function to each tensor, and keep the tuples and dicts around them."""
    if isinstance(returned, Tensor):
        return function(returned)
    return pytree.tree_map_only(Tensor, function, returned)
