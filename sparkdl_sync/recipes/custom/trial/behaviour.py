"""Asks a model what range its outputs keep to, and a loss where it draws them."""

from __future__ import annotations

import itertools
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sparkdl_sync.formats.outputs import Form
from sparkdl_sync.recipes.custom.recipe import CustomRecipe
from sparkdl_sync.recipes.custom.trial.probe import Probe
from sparkdl_sync.recipes.custom.trial.steady import steady
from sparkdl_sync.tasks.outputs import main_output

_PUSHED_PARAMETERS = 4
_PUSH = 100
# Of a gradient's mass, so much more must point one way than the other.
_CLEAR = 0.8


def sample_outputs(probe: Probe, *, training: bool) -> Tensor:
    return main_output(sample_returned(probe, training=training))


def sample_returned(probe: Probe, *, training: bool) -> Any:
    with steady(probe.model(training=training)) as model:
        return CustomRecipe().forward(probe.spec)(model, probe.plain_batch(probe.sample).inputs)


def joint_form(outputs: Tensor) -> Form | None:
    """Tell whether each row's outputs are one distribution over classes, as after a softmax."""
    if outputs.ndim < 2 or outputs.shape[1] < 2:
        return None
    if outputs.min() >= 0 and (outputs.sum(1) - 1).abs().max() < 1e-4:
        return "probabilities"
    return "log_probabilities" if outputs.logsumexp(1).abs().max() < 1e-4 else None


def form_of(probe: Probe, *, training: bool) -> Form | None:
    """Give the form of outputs that keep to its range for any weights, and None for those that do not.

    A new model's logits may well lie between 0 and 1. So its last parameters are pushed far, both ways.
    """
    usual = sample_outputs(probe, training=training)
    if joint := joint_form(usual):
        return joint
    if (form := _form_by_range(usual)) is None:
        return None
    last = list(itertools.islice(_nearest_parameters(usual), _PUSHED_PARAMETERS))
    kept = [parameter.data for parameter in last]
    pushed = []
    try:
        for sign in (1, -1):
            generator = torch.Generator().manual_seed(0)
            for parameter, values in zip(last, kept, strict=True):
                # Two factors that both change their sign would give the same product.
                own_sign = sign if parameter is last[0] else 1
                parameter.data = values + own_sign * _PUSH * torch.randn(values.shape, generator=generator)
            pushed.append(sample_outputs(probe, training=training).detach())
    except Exception:  # It checks its own parameters.
        return None
    finally:
        for parameter, values in zip(last, kept, strict=True):
            parameter.data = values
    return form if last and _form_by_range(torch.cat(pushed)) == form else None


def _form_by_range(outputs: Tensor) -> Form | None:
    if not ((outputs < 0) | (outputs > 1)).any():
        return "probabilities"
    return None if (outputs > 0).any() else "log_probabilities"


def _nearest_parameters(outputs: Tensor) -> Iterator[Tensor]:
    waiting = deque([outputs.grad_fn] if outputs.grad_fn else [])
    seen = set()
    while waiting:
        node: Any = waiting.popleft()
        if node is not None and node not in seen:
            seen.add(node)
            yield from [node.variable] if hasattr(node, "variable") else []
            waiting.extend(earlier for earlier, _ in node.next_functions)


class LossBehaviour:
    """Gives a user's loss or step made-up outputs in place of the model's, and reads the gradient."""

    def __init__(self, probe: Probe, outputs: Tensor) -> None:
        self._probe = probe
        self.outputs = outputs.detach().float()
        self.labels: Tensor = probe.plain_batch(probe.sample).targets
        # These suit logits and probabilities alike.
        middling = 0.3 + 0.4 * torch.rand(self.outputs.shape, generator=torch.Generator().manual_seed(0))
        self._usual = self._gradient(middling)

    @property
    def is_known(self) -> bool:
        """Whether the loss takes the outputs at all."""
        return _is_telling(self._usual)

    @property
    def strength(self) -> float:
        return float(self._usual.nan_to_num().abs().sum())

    def favours(self, flags: Tensor) -> bool:
        """Tell whether the loss raises the outputs that are flagged, and lowers the others."""
        return _agreement(self._usual, flags.mean(1, keepdim=True) - flags if _has_classes(flags) else 0.5 - flags) > 0

    def ignores_shift(self) -> bool:
        """Tell whether only the differences between a row's outputs count, as under a softmax."""
        usual = self._usual
        return _has_classes(usual) and bool(usual.sum(1).abs().sum() < 1e-4 * usual.abs().sum())

    def beyond(self, flags: Tensor) -> Form:
        """Tell what the loss takes for labels of 0 and 1, by what it makes of outputs just outside that range."""
        gradient = self._gradient(2 * flags - 0.5, is_rounded=True)
        if not _is_telling(gradient):
            return "probabilities"
        return "logits" if _agreement(gradient, 0.5 - flags) > _CLEAR else "values"

    def applies_activation(self, flags: Tensor) -> bool:
        """Tell whether the loss has a softmax or a sigmoid of its own, which flatten it far outside 0 to 1."""
        if self.ignores_shift():
            return True
        far = self._gradient(60 * flags - 30, is_rounded=True)
        return bool(far.abs().sum() < 1e-6 * self._usual.abs().sum()) and self.beyond(flags) == "logits"

    def is_linear(self, flags: Tensor) -> bool:
        """Tell whether the loss raises the flagged outputs as much when they are far above the others."""
        return not self.ignores_shift() and torch.allclose(self._gradient(60 * flags - 30), self._usual)

    def draws_to_labels(self) -> bool:
        """Tell whether outputs a little above or below the label are drawn back to it, as far as can be seen."""
        labels = self.labels.float().reshape(self.outputs.shape)
        offset = float(labels.std(correction=0)) / 4 or 0.25
        for sign in (1, -1):
            gradient = self._gradient(labels + sign * offset)
            if _is_telling(gradient) and sign * _agreement(gradient, torch.ones_like(gradient)) < _CLEAR:
                return False
        return True

    def _gradient(self, values: Tensor, *, is_rounded: bool = False) -> Tensor:
        """It is NaN where the loss cannot be computed."""
        probe = self._probe
        batch = probe.plain_batch(probe.sample)
        batch = replace(batch, targets=batch.targets.round()) if is_rounded else batch
        leaf = values.clone().requires_grad_()
        try:
            with warnings.catch_warnings(action="ignore"), steady(probe.model(training=True)) as model:
                with _Substitution(self.outputs, leaf):
                    total = probe.plain_task().step(model, batch).total
                (gradient,) = torch.autograd.grad(total, leaf)
        except Exception:
            return torch.full_like(values, torch.nan)
        return gradient if total.isfinite() else gradient * torch.nan


class _Substitution(TorchFunctionMode):
    """Knows the outputs by their values, so a step may get them from any method, or use them within the model."""

    def __init__(self, outputs: Tensor, substitute: Tensor) -> None:
        super().__init__()
        self._outputs = outputs.flatten()
        self._substitute = substitute

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return function(
            *map(self._replaced, args), **{key: self._replaced(each) for key, each in (kwargs or {}).items()}
        )

    def _replaced(self, given: Any) -> Any:
        if type(given) in (list, tuple):
            return type(given)(map(self._replaced, given))
        is_alike = isinstance(given, Tensor) and given.grad_fn is not None and given.numel() == len(self._outputs)
        if is_alike and not given.is_sparse and torch.equal(given.flatten().float(), self._outputs):
            return self._substitute.reshape(given.shape).to(given.dtype, copy=True)
        return given


def _has_classes(values: Tensor) -> bool:
    return values.ndim > 1 and values.shape[1] > 1


def _is_telling(gradient: Tensor) -> bool:
    return bool(gradient.isfinite().all() and gradient.any())


def _agreement(gradient: Tensor, direction: Tensor) -> float:
    """Give 1 if all of a gradient has the signs of a direction, and -1 if none has."""
    products = gradient * direction
    return float(products.sum() / products.abs().sum())
