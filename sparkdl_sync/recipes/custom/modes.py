"""Decides which parts of a user's model stay in evaluation mode while the rest trains."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn


def given_in_eval(model: nn.Module, *, is_lightning: bool) -> tuple[str, ...]:
    """Name the submodules that are in evaluation mode on purpose. Lightning's Trainer leaves every one as it is.

    A model that is in that mode as a whole has only been loaded or evaluated. So has a part that `from_pretrained`
    made and that has weights to train, to which a plain loop gives its dropout and its gradient checkpointing.
    """
    if not model.training:
        return ()
    loaded = [] if is_lightning else [module for module in model.modules() if _is_loaded_to_train(module)]
    trained = {part for module in loaded for part in module.modules()}
    return tuple(name for name, module in model.named_modules() if not module.training and module not in trained)


def outermost(names: Sequence[str]) -> list[str]:
    """Leave out the names of modules whose parent is named too."""
    named = set(names)
    return [name for name in names if name.rpartition(".")[0] not in named]


def _is_loaded_to_train(module: nn.Module) -> bool:
    is_loaded = not module.training and hasattr(type(module), "from_pretrained")
    return is_loaded and any(parameter.requires_grad for parameter in module.parameters())
