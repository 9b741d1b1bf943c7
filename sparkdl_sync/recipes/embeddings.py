"""Takes a vector for each row from a model: the one that it makes itself, what its head reads, or a named layer's."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparkdl_sync.console import some
from sparkdl_sync.errors import UsageError, did_you_mean
from sparkdl_sync.formats.outputs import Outputs
from sparkdl_sync.recipes.recipe import Forward
from sparkdl_sync.recipes.text.pooled import mean_of_tokens
from sparkdl_sync.tasks.outputs import main_output

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
# Before a layer's name, this asks for what goes into it.
_INPUT = "input:"
_NAMES_OF_EMBEDDINGS = ("sentence_embedding", "embedding", "embeddings")


def require_layer(model: nn.Module, layer: str | None) -> None:
    """Refuse a layer that the model lacks."""
    names = [name for name, _ in model.named_modules()]
    if layer is not None and (name := layer.removeprefix(_INPUT)) not in names:
        children = [name for name, _ in model.named_children()]
        raise UsageError(f"The model has no layer '{name}'.{did_you_mean(name, names)} It has: {some(children, 20)}.")


class Embedder:
    """Watches a model, which `forward` applies to a batch's inputs.

    Without `layer`, it takes the input of the last layer. For a user's model, which has `outputs`, the first batch
    may show that the model makes an embedding itself.
    """

    def __init__(
        self,
        model: nn.Module,
        forward: Forward,
        layer: str | None,
        *,
        outputs: Outputs | None = None,
        has_members: bool = False,
    ) -> None:
        self._model = model
        self._apply = functools.partial(forward, model)
        self._layer = layer
        self._outputs = outputs
        self._has_members = has_members  # The layer then gives members x rows x values.

    def __call__(self, inputs: Any) -> Tensor:
        """Give rows x values. A vector for each token becomes the mean over the text's real tokens."""
        if self._layer is None:
            self._layer = self._chosen_layer(inputs)
        seen = self._seen(self._layer, inputs)
        seen = seen.mean(0) if self._has_members else seen
        mask = _attention_mask(inputs)
        if mask is not None and seen.ndim == 3 and seen.shape[:2] == mask.shape:
            return mean_of_tokens(seen, mask)
        return seen.reshape(len(seen), -1)

    def _seen(self, layer: str, inputs: Any) -> Tensor:
        seen = []

        def keep(module: nn.Module, arguments: Sequence[Any], output: Any = None) -> None:
            vector = _vector(arguments if output is None else output)
            seen.append(vector.to_dense().clone())  # A layer may work in place.

        module = self._model.get_submodule(layer.removeprefix(_INPUT))
        with module.register_forward_pre_hook(keep) if layer.startswith(_INPUT) else module.register_forward_hook(keep):
            self._apply(inputs)
        if not seen:
            raise UsageError("The layer does not run in the model's forward pass. Name another.")
        return seen[-1]

    def _chosen_layer(self, inputs: Any) -> str:
        """Name where the embedding is, or refuse if the model allows two answers."""
        returned, layers = self._with_calls(inputs, lambda module: isinstance(module, _LAYERS))
        last = layers[-1] if layers else None
        if self._outputs is None:
            return _input_of(last)
        if isinstance(returned, Mapping) and any(name in returned for name in _NAMES_OF_EMBEDDINGS):
            return ""
        main = main_output(returned)
        are_logits = "logits" in returned if isinstance(returned, Mapping) else hasattr(returned, "logits")
        are_scores = are_logits or main[0].numel() == 1 or bool(self._outputs.classes) or self._outputs.are_positions
        if not are_scores and (last is None or self._is_embedding(main, last, inputs)):
            return ""
        encoders = self._with_calls(inputs, _is_sentence_transformer)[1]
        if len(encoders) > 1 or (last is not None and not encoders and layers.count(last) > 1):
            raise UsageError(
                f"The model applies {some(sorted(set(encoders)) or [str(last)])} to several inputs, so a row has no "
                "single embedding. Name a layer with layer=, or apply that part of run.model yourself."
            )
        inner = encoders[0] if encoders else _input_of(last)
        if are_scores or self._outputs.are_explained:
            return inner
        raise UsageError(
            'The embedding may be what the model returns, or what its last layer reads. For the first, give layer="". '
            f'For the second, give layer="{inner}".'
        )

    def _is_embedding(self, main: Tensor, last: str, inputs: Any) -> bool:
        """Tell whether the model's output has a length of 1, pools the last layer's, or does not come from that."""
        if main.ndim == 2 and torch.allclose(main.norm(dim=1), main.new_ones(()), atol=1e-4):
            return True
        shapes = []

        def spoil(module: nn.Module, arguments: Any, output: Tensor) -> Tensor:
            shapes.append(output.shape)
            return output * torch.nan

        with self._model.get_submodule(last).register_forward_hook(spoil):
            comes_from_it = main_output(self._apply(inputs)).isnan().any()
        return not comes_from_it or (main.ndim == 2 < len(shapes[-1]) and shapes[-1][1:].numel() != main.shape[1])

    def _with_calls(self, inputs: Any, is_watched: Callable[[nn.Module], bool]) -> tuple[Any, list[str]]:
        """Give what the model returns, and the names of some of its modules in the order that they ran."""
        calls: list[str] = []
        with contextlib.ExitStack() as hooks:
            for name, module in self._model.named_modules():
                if is_watched(module):
                    hooks.enter_context(module.register_forward_hook(lambda *_, name=name: calls.append(name)))
            return self._apply(inputs), calls


def _is_sentence_transformer(module: nn.Module) -> bool:
    return any(kind.__name__ == "SentenceTransformer" for kind in type(module).__mro__)


def _vector(output: Any) -> Tensor:
    """Give the tensor that is called an embedding, or else the main one."""
    names = [name for name in _NAMES_OF_EMBEDDINGS if isinstance(output, Mapping) and name in output]
    return main_output(output[names[0]] if names else output)


def _input_of(last: str | None) -> str:
    if last is None:
        raise UsageError("The model has no linear or convolutional layer. Name the layer whose output you want.")
    return f"{_INPUT}{last}"


def _attention_mask(inputs: Any) -> Tensor | None:
    """Find the mask of a batch's first text."""
    if not isinstance(inputs, Mapping):
        return None
    masks = [inputs.get("attention_mask"), *map(_attention_mask, inputs.values())]
    return next((mask for mask in masks if mask is not None), None)
