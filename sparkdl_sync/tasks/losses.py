"""The losses of a model that learns to predict a label."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sparkdl_sync.dataset.loader import Targets, Weighted, labels_of
from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.engine.device import full_precision
from sparkdl_sync.engine.task import Loss, Step
from sparkdl_sync.tasks.outputs import OutputMath, main_output
from sparkdl_sync.torch_private import hooks_of, map_tensors

# It takes all that a model returned, and the targets.
LossFunction = Callable[[Any, Targets], Loss]

# Each of these is a mean of terms that belong to one row each. A module's attributes are its function's arguments.
_MEANS_OF_TERMS: dict[type, Callable[..., Tensor]] = {
    nn.CrossEntropyLoss: functional.cross_entropy,
    nn.NLLLoss: functional.nll_loss,
    nn.BCELoss: functional.binary_cross_entropy,
    nn.BCEWithLogitsLoss: functional.binary_cross_entropy_with_logits,
    nn.MSELoss: functional.mse_loss,
    nn.L1Loss: functional.l1_loss,
    nn.SmoothL1Loss: functional.smooth_l1_loss,
    nn.HuberLoss: functional.huber_loss,
    nn.PoissonNLLLoss: functional.poisson_nll_loss,
}


@dataclass
class LossStep(Step):
    """Gives the model's outputs to a loss. Class weights and label smoothing change that in training only."""

    forward: Callable[[nn.Module, Any], Any]
    training: LossFunction
    evaluation: LossFunction
    weighs_rows: bool = False

    def __call__(self, model: nn.Module, batch: Batch) -> Loss:
        return self.training(self.forward(model, batch.inputs), batch.targets)

    def validate(self, model: nn.Module, batch: Batch) -> tuple[Any, Loss]:
        returned = self.forward(model, batch.inputs)
        return returned, self.evaluation(returned, batch.targets)


def balancing_weights(class_rows: Sequence[int], device: torch.device) -> Tensor:
    """Weigh the classes so that each counts the same in all, and the mean weight of a row is 1."""
    rows = torch.tensor(class_rows, dtype=torch.float32, device=device)
    return rows.sum() / (rows > 0).sum() / rows.clamp(min=1)


def usual_loss(math: OutputMath) -> LossFunction:
    """Give the loss that goes with a kind of output."""

    def loss(returned: Any, targets: Targets) -> Loss:
        if math.outputs.ignored is not None:
            labels = labels_of(targets)
            weights = targets.weights if isinstance(targets, Weighted) else 1
            counted = (labels != math.outputs.ignored).flatten(1).float().mean(1)
            return Loss((math.row_losses(main_output(returned), labels) * weights).sum(), (counted * weights).sum())
        if not isinstance(targets, Weighted):
            return Loss(math.summed_loss(main_output(returned), targets))
        of_rows = math.row_losses(main_output(returned), targets.labels)
        return Loss((of_rows * targets.weights).sum(), targets.weights.sum())

    return loss


def with_row_weights(
    own: Callable[[Any, Tensor], Loss], function: Callable[..., Any], math: OutputMath
) -> LossFunction:
    """Let a loss that knows nothing of weights take them. `own` calls the user's `function` on rows that have none."""
    mean_of_terms = _as_mean_of_terms(function)

    def loss(returned: Any, targets: Targets) -> Loss:
        if not isinstance(targets, Weighted):
            return own(returned, targets)
        if mean_of_terms is None:
            return _by_weight(own, returned, targets)
        main = main_output(returned)
        with full_precision(main.device.type):
            return _by_term(mean_of_terms, main, math.targets(main, targets.labels), targets.weights)

    return loss


def _as_mean_of_terms(loss: Callable[..., Any]) -> functools.partial[Tensor] | None:
    """Give one of torch's own mean losses as its function with its options, and any other loss as None."""
    if (function := _MEANS_OF_TERMS.get(type(loss))) and isinstance(loss, nn.Module) and not hooks_of(loss):
        names = inspect.signature(function).parameters
        loss = functools.partial(function, **{name: getattr(loss, name) for name in names if hasattr(loss, name)})
    call = loss if type(loss) is functools.partial else functools.partial(loss)
    is_mean = call.keywords.get("reduction", "mean") == "mean" and not {"size_average", "reduce"} & set(call.keywords)
    return call if call.func in _MEANS_OF_TERMS.values() and is_mean and not call.args else None


def _by_term(mean_of_terms: functools.partial[Tensor], main: Tensor, targets: Tensor, weights: Tensor) -> Loss:
    """Call a loss once, with no reduction. The sums are in the units of `OwnLoss`."""
    terms = mean_of_terms(main, targets, reduction="none").reshape(len(weights), -1)
    if targets.is_floating_point() or mean_of_terms.func not in (functional.cross_entropy, functional.nll_loss):
        return Loss((terms.mean(1) * weights).sum(), weights.sum())
    # These two divide by the targets' class weights, in which an ignored target has none.
    class_weights = mean_of_terms.keywords.get("weight")
    ignored = mean_of_terms.keywords.get("ignore_index", -100)
    shares = functional.nll_loss(-torch.ones_like(main), targets, class_weights, ignore_index=ignored, reduction="none")
    scaled = weights if class_weights is None else weights / class_weights.mean()
    return Loss((terms.sum(1) * scaled).sum(), (shares.reshape_as(terms).sum(1) * scaled).sum())


def _by_weight(own: Callable[[Any, Tensor], Loss], returned: Any, targets: Weighted) -> Loss:
    """Call a loss once for the rows of each weight. To find those rows, the host waits for a GPU."""
    totals = []
    divisors = []
    for weight in targets.weights.unique():
        rows = targets.weights == weight
        total, divisor, _ = own(_some_rows(returned, rows), targets.labels[rows])
        totals.append(weight * total)
        divisors.append(weight * (rows.sum() if divisor is None else divisor))
    return Loss(torch.stack(totals).sum(), torch.stack(divisors).sum())


def _some_rows(returned: Any, rows: Tensor) -> Any:
    return map_tensors(lambda tensor: tensor[rows] if tensor.shape[:1] == rows.shape else tensor, returned)


def over_members(single: LossFunction) -> LossFunction:
    """Give the mean loss of an ensemble, whose outputs are members x rows x outputs."""

    def loss(returned: Tensor, targets: Targets) -> Loss:
        members = len(returned)
        repeated = map_tensors(lambda tensor: torch.cat([tensor] * members), targets)
        total, weight, _ = single(returned.flatten(0, 1), repeated)
        return Loss(total / members, None if weight is None else weight / members)

    return loss
