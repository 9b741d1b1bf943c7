"""What the engine needs to know about a problem. A task is put together from a model, a loader and an objective."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from sparkdl_sync.dataset.loader import Loader
from sparkdl_sync.engine.batch import Batch
from sparkdl_sync.engine.dropout import dropping_by_part
from sparkdl_sync.engine.randomness import seed_generators


class Loss(NamedTuple):
    total: Tensor  # over a batch
    weight: Tensor | None = None  # what the total is divided by, where that is not the number of rows
    logged: Tensor | None = None  # for each of the objective's `logged`, a sum over the rows and their number


class Metric(NamedTuple):
    name: str
    higher_is_better: bool = False


class Measurement(NamedTuple):
    """What an objective finds in one batch of an evaluation."""

    means: Mapping[str, tuple[Tensor, Tensor | int]]  # for each of its `means`, a sum and what that is divided by
    kept: Mapping[str, Tensor] = {}  # for each of its `kept`, a tensor with a row for each sample


class Objective(ABC):
    """Says what a model's outputs should be, and measures how far off they are."""

    weighs_rows = False  # whether `loss` may give a weight
    logged: Sequence[str] = ()  # the values, besides the loss, that each training step reports
    means: Sequence[str] = ("loss",)  # the metrics that are means over the rows
    kept: Sequence[str] = ()  # what is gathered from every row of a split
    summaries: Sequence[str] = ()  # the metrics that are computed from that
    goal: Sequence[Metric] = (Metric("loss"),)  # The best checkpoint goes by the first, and then by the next.

    @abstractmethod
    def loss(self, outputs: Any, batch: Batch) -> Loss:
        """Sum the training loss over a batch."""

    def measure(self, outputs: Any, batch: Batch) -> Measurement:
        """Measure one batch of an evaluation."""
        total, weight, _ = self.loss(outputs, batch)
        return Measurement({"loss": (total, batch.size if weight is None else weight)})

    def derive(self, means: Mapping[str, float]) -> Mapping[str, float]:
        """Give further metrics that follow from the means over a whole split."""
        return {}

    def summarise(self, kept: Mapping[str, Tensor]) -> Mapping[str, Tensor | float]:
        """Compute the `summaries` from what was kept of a whole split."""
        return {}


class Mixing:
    """Blends the samples of a training batch with one another. This base blends none."""

    def draw(self, batch: Batch) -> Batch:
        """Decide how a batch is blended, outside any CUDA graph."""
        return batch

    def loss(self, apply: Callable[[Any], Any], objective: Objective, batch: Batch) -> Loss:
        """Apply the model to a drawn batch, whose inputs are finished, and sum its loss."""
        return objective.loss(apply(batch.inputs), batch)


def call_model(model: nn.Module, inputs: Any) -> Any:
    """Call a model with a dict's items as keywords, or else with one argument."""
    return model(**inputs) if isinstance(inputs, Mapping) else model(inputs)


@dataclass(frozen=True)
class Task:
    """All that is particular to one problem.

    Attributes:
        make_model: Gives a new model, initialised from torch's global generator.
        make_optimizer: Gives its optimizer. The schedule scales each group's rate as it scales lr.base.
        is_static: Whether the code is known to run the same kernels on every full micro-batch, to use every
            parameter, and to draw only from torch. Such a task can be replayed from a CUDA graph.
        micro_batches_in_a_pass: How many may be merged. More than one needs a model that treats each row by itself.
        kept_in_eval: The names of the submodules that stay in evaluation mode during training.
        derived_buffers: The names of the buffers that a training pass computes from the weights alone.
    """

    make_model: Callable[[], nn.Module]
    make_optimizer: Callable[[nn.Module], Any]
    loader: Loader
    objective: Objective
    mixing: Mixing = field(default_factory=Mixing)
    forward: Callable[[nn.Module, Any], Any] = call_model
    is_static: bool = False
    micro_batches_in_a_pass: int = 1
    kept_in_eval: Collection[str] = ()
    derived_buffers: Collection[str] = ()

    def in_mode(self, model: nn.Module, *, training: bool) -> nn.Module:
        """Put a model into the mode for training or for evaluation, and give it back."""
        model.train(training)
        for name in self.kept_in_eval:
            model.get_submodule(name).training = False  # Its eval() would reach children that do train.
        return model

    def stage(self, batch: Batch) -> Batch:
        """Do the work on a training batch that cannot be in a CUDA graph."""
        return self.mixing.draw(replace(batch, inputs=self.loader.inputs.stage(batch.inputs)))

    def finish(self, batch: Batch, *, training: bool) -> Batch:
        """Give a batch the inputs that the model takes, and its targets."""
        if not self.is_static:
            seed_generators(batch.seed)
        inputs = self.loader.inputs.finish(batch.inputs, training=training)
        return replace(batch, inputs=inputs, targets=self.loader.targets.finish(batch.targets, training=training))

    def loss(self, model: nn.Module, batch: Batch) -> Loss:
        """Sum the loss over a staged batch."""
        finished = self.finish(batch, training=True)
        with dropping_by_part(model, batch.parts):
            return self.mixing.loss(lambda inputs: self.forward(model, inputs), self.objective, finished)

    def rehearse(self, model: nn.Module, batch: Batch) -> None:
        """Run a training pass on a copy of an evaluation's batch, for what it does to the model's buffers."""
        finished = self.finish(batch.map(Tensor.clone), training=False)
        self.objective.loss(self.forward(model, finished.inputs), finished)

    def measure(self, model: nn.Module, batch: Batch) -> Measurement:
        """Apply the model to one batch of an evaluation."""
        finished = self.finish(batch, training=False)
        return self.objective.measure(self.forward(model, finished.inputs), finished)
