"""Finds uses of the module that the user gave. Only its copies train, so such a use sees the first weights for ever."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sparkdl_sync.console import some
from sparkdl_sync.engine.buffers import unchanged_buffers
from sparkdl_sync.recipes.custom.trial.probe import Fault, Finding, Probe, metric_values
from sparkdl_sync.tasks.outputs import main_output
from sparkdl_sync.torch_private import tensors_in


def original_findings(probe: Probe, original: nn.Module) -> Iterator[Finding]:
    """Run the training's parts and the metrics, and name the original's trained parameters that they compute with."""
    with (
        contextlib.suppress(Exception),  # The other checks report a part that fails.
        unchanged_buffers(probe.parts.model),
        unchanged_buffers(original),
        _Uses(original) as uses,
    ):
        probe.task.loss(probe.model(training=True), probe.batch(training=True))
        if probe.parts.metrics:
            list(metric_values(probe, main_output(probe.returned(training=False))))
    if uses.names:
        yield Fault(
            f"Your code reads {some(sorted(uses.names))} from the very module that you gave, and only copies of that "
            "are trained. Give a step=, and read the weights from its first argument. For weights that stay as they "
            "are, use copy.deepcopy(model)."
        )


class _Uses(TorchFunctionMode):
    """To ask for a parameter's shape or device is no use of it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._trained: dict[Tensor, str] = {each: name for name, each in model.named_parameters() if each.requires_grad}
        self.names: set[str] = set()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if tensors_in(result) or function in (Tensor.item, Tensor.__float__, Tensor.tolist):
            self.names.update(self._trained[each] for each in tensors_in((args, kwargs)) if each in self._trained)
        return result
