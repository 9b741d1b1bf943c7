"""Finds out how a user's loss takes masks, by watching it compute."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from sparkdl_sync.errors import UsageError
from sparkdl_sync.recipes.custom.trial.loss_use import called
from sparkdl_sync.tasks.outputs import main_output
from sparkdl_sync.torch_private import map_tensors


def require_clear_output(returned: Any) -> None:
    """Refuse a dict whose prediction is the first entry by our rule, and another by torchvision's."""
    if isinstance(returned, Mapping) and "logits" not in returned and "out" in list(returned)[1:]:
        raise UsageError(f"The model returns {', '.join(returned)}. Put its prediction first, or call that logits.")


def takes_classes(loss: Callable[..., Any], returned: Any, masks: Tensor) -> bool:
    """Tell whether a loss of one channel takes masks as they are, and not as floats in the shape of the outputs."""
    return any(called(loss, given, masks) for given in (returned, main_output(returned)))


def require_ignoring(loss: Callable[[Any, Tensor], Any], returned: Any, masks: Tensor, ignore: int) -> None:
    """Refuse a loss whose gradient reaches ignored pixels. Only those far from the others are looked at."""
    width = masks.shape[-1]
    masks = masks.clone()
    masks[..., : width // 2] = ignore
    leaves = map_tensors(lambda tensor: tensor.detach().requires_grad_(tensor.is_floating_point()), returned)
    with torch.enable_grad():
        total = loss(map_tensors(Tensor.clone, leaves), masks).total
    (gradient,) = torch.autograd.grad(total, main_output(leaves), allow_unused=True)
    if gradient is not None and gradient[..., : width // 4].nan_to_num().any():
        raise UsageError(
            f"The loss does not leave out the pixels whose mask is {ignore}. Multiply its terms by mask != {ignore}. "
            "For a term over all the pixels, give a step= in place of the loss."
        )
