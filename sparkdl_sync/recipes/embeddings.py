"""Takes a vector for each row from within a model: the input of its last layer, or the output of a named one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from sparkdl_sync.console import some
from sparkdl_sync.errors import UsageError, did_you_mean
from sparkdl_sync.recipes.recipe import Forward
from sparkdl_sync.recipes.text.pooled import mean_of_tokens
from sparkdl_sync.tasks.outputs import main_output

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def require_layer(model: nn.Module, layer: str | None) -> None:
    """Refuse a layer that the model lacks. None stands for the last."""
    names = [name for name, _ in model.named_modules()]
    if layer is not None and layer not in names:
        children = [name for name, _ in model.named_children()]
        raise UsageError(f"The model has no layer '{layer}'.{did_you_mean(layer, names)} It has: {some(children, 20)}.")
    if layer is None and not any(isinstance(module, _LAYERS) for module in model.modules()):
        raise UsageError("The model has no linear or convolutional layer. Name the layer whose output you want.")


class Embedder:
    """Watches a model, which `forward` applies to a batch's inputs. Without `layer`, it takes the last that runs."""

    def __init__(self, model: nn.Module, forward: Forward, layer: str | None, *, has_members: bool = False) -> None:
        self._model = model
        self._forward = forward
        self._seen: Tensor | None = None
        self._has_members = has_members  # The layer then gives members x rows x values.
        if layer is not None:
            model.get_submodule(layer).register_forward_hook(self._keep_output)
            return
        for module in model.modules():
            if isinstance(module, _LAYERS):
                module.register_forward_pre_hook(self._keep_input)

    def __call__(self, inputs: Any) -> Tensor:
        """Give rows x values. A vector for each token becomes the mean over the text's real tokens."""
        self._seen = None
        self._forward(self._model, inputs)
        if self._seen is None:
            raise UsageError("The layer does not run in the model's forward pass. Name another.")
        seen: Tensor = self._seen.mean(0) if self._has_members else self._seen
        mask = _attention_mask(inputs)
        if mask is not None and seen.ndim == 3 and seen.shape[:2] == mask.shape:
            return mean_of_tokens(seen, mask)
        return seen.reshape(len(seen), -1)

    def _keep_input(self, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        self._seen = arguments[0].to_dense().float() if arguments else self._seen

    def _keep_output(self, module: nn.Module, arguments: Any, output: Any) -> None:
        self._seen = main_output(output).clone()  # The next layer may work in place.


def _attention_mask(inputs: Any) -> Tensor | None:
    """Find the mask of a batch's first text."""
    if not isinstance(inputs, Mapping):
        return None
    masks = [inputs.get("attention_mask"), *map(_attention_mask, inputs.values())]
    return next((mask for mask in masks if mask is not None), None)
