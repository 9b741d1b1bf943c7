"""What the training loop needs to know about a problem."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from sparkdl_sync.data.dataset.reader import Rows
from sparkdl_sync.data.loading.processes.messages import Decoding
from sparkdl_sync.schedule.order import MicroBatch

# Inputs and labels first. Its tensors are moved to the device, and anything else is left as it is.
Batch = tuple[Any, ...]
Collate = Callable[[MicroBatch, Rows], Batch]
# In a measurement, this is the label of a row that the loss ignores.
IGNORED = -1


class Loss(NamedTuple):
    total: Tensor  # over a batch
    weight: Tensor | None = None  # what the total is divided by, where that is not the number of rows


class Measurement(NamedTuple):
    """What a model gave for one batch of a validation."""

    sums: Tensor  # of each of the task's `metrics`
    counts: Tensor  # what each sum is divided by
    labels: Tensor
    probabilities: Tensor | None  # of each sample's classes
    outputs: Tensor
    targets: Tensor  # the labels, as a loss or a metric takes them


class Task(Protocol):
    columns: list[str]
    metrics: list[str]  # those that are means over the rows
    whole_metrics: Mapping[str, Callable[..., Any]]  # functions of a whole split's outputs and targets
    weighs_rows: bool  # whether `loss` may give a weight
    sample_bytes: int  # of one collated sample
    head: str  # the name of the model's last layer, if that is known
    may_skip_parameters: bool  # whether a forward pass may leave some unused
    is_static: bool  # whether `loss` runs the same kernels for every full micro-batch, and so suits a CUDA graph

    def build_model(self) -> nn.Module:
        """A new model, initialised from torch's global generator."""

    def build_optimizer(self, model: nn.Module) -> Any:
        """Each group's rate is its `initial_lr` times the schedule's ratio to lr.base."""

    def collate(self, samples: int, *, training: bool) -> Collate:
        """A function from stored rows to a batch on the CPU, for a split of this size. Threads call it."""

    def decoding(self, *, training: bool) -> Decoding | None:
        """The part of collation that other processes can do, if there is one."""

    def assemble(self, batch: MicroBatch, inputs: Any, rows: Rows) -> Batch:
        """The rest of collation: make a batch of its decoded inputs and its other columns."""

    def stage(self, batch: Batch) -> Batch:
        """Do the work on a training batch that differs from one to the next, and so cannot be in a CUDA graph."""

    def loss(self, model: nn.Module, batch: Batch) -> Loss:
        """Sum the loss over a staged batch."""

    def measure(self, model: nn.Module, batch: Batch) -> Measurement:
        """Apply the model to a batch of a validation."""

    def describe(self) -> dict[str, Any]:
        """What someone needs to use the exported weights."""

    def export_files(self, weights: dict[str, Tensor]) -> dict[str, bytes]:
        """The files of the exported model, given the trained one's state dict."""
