"""What turns stored rows into tensors: for one column, or for all of a schema."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparkdl_sync.config.schema import Image
from sparkdl_sync.schedule.order import MicroBatch

if TYPE_CHECKING:
    import torch

# By the stored columns' names. Each is an Arrow array or, if it holds bytes, a list.
Rows = dict[str, Any]
Load = Callable[[MicroBatch, Rows], Any]
Decode = Callable[[MicroBatch, list[bytes]], NDArray[np.uint8]]
Transform = Callable[..., Any]


class Transforms(NamedTuple):
    """A user's transforms. Each runs on the CPU and in the main thread, so that its randomness follows the seed."""

    training: Transform | None = None
    evaluation: Transform | None = None

    def of(self, *, training: bool) -> Transform | None:
        """Give the transform for training, or for evaluation and scoring."""
        return self.training if training else self.evaluation


@dataclass(frozen=True)
class Loading:
    """All that an encoder may need besides its column. `seed` and `micro_batch` matter only in training."""

    device: torch.device
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)  # vocabularies and tokenizers
    image: Image = field(default_factory=Image)
    transforms: Transforms = Transforms()  # noqa: RUF009
    channels_last: bool = False  # It is quicker, and a user's `.view()` fails on it.
    seed: int = 0
    micro_batch: int = 1
    label_map: Sequence[int] = ()  # for each of a dataset's classes, its index among the model's, if the two differ


@dataclass(frozen=True)
class Decoding:
    """How one column of a micro-batch becomes pixels. `decode` is pickled, and keeps nothing between calls."""

    column: str
    decode: Decode
    shape: tuple[int, ...]  # of a full micro-batch


class Padded(NamedTuple):
    """Sequences, filled up with zeros to the longest of their micro-batch."""

    values: torch.Tensor
    mask: torch.Tensor  # rows x steps; True where a step is real


class Encoder:
    """Turns stored rows into a batch's tensors, in up to three stages. Most kinds of column need only `collate`."""

    columns: Sequence[str] = ()  # the stored ones that it reads
    sample_bytes = 0  # what a loaded sample takes, beyond its stored size
    is_light = True  # whether loading is so quick that a thread for it would cost more than it saves
    rows_at_once = 1024  # in scoring

    def collate(self, rows: Rows) -> Any:
        """Make any nest of plain tensors, which is moved to the device before `finish`."""
        import torch

        return {name: torch.tensor(rows[name].to_pylist()) for name in self.columns}

    def loader(self, samples: int, *, training: bool) -> Load:
        """Give the first stage, for a split of this size. It runs in several threads, and gives inputs on the CPU."""
        return lambda planned, rows: self.collate(rows)

    def loaded(self, rows: Rows, samples: NDArray[np.int64], *, training: bool = False) -> Any:
        """Do the first stage once, outside any epoch. The rows' numbers in `samples` key their augmentation."""
        return self.loader(0, training=training)(MicroBatch(0, 0, 0, samples, ()), rows)

    def decoding(self, *, training: bool) -> Decoding | None:
        """Give the first stage in a form that other processes can run, if it has one."""
        return None

    def stage(self, inputs: Any) -> Any:
        """Do the work on the device that differs between training batches, and so cannot be in a CUDA graph.

        Only features have this stage.
        """
        return inputs

    def finish(self, inputs: Any, *, training: bool) -> Any:
        """Do the last stage, in the main thread. It may draw from the global generators."""
        return inputs

    def lengths(self, rows: Rows) -> list[NDArray[np.int64]]:
        """Give each row's length in whatever is padded. Rows that agree in these are loaded as each would be alone."""
        return []


class PlainEncoder(Encoder):
    """Makes one tensor of one stored column, through numpy."""

    def __init__(self, stored: str, to_array: Callable[[Any], NDArray[Any]]) -> None:
        self.columns = (stored,)
        self._to_array = to_array

    def collate(self, rows: Rows) -> torch.Tensor:
        import torch

        return torch.from_numpy(self._to_array(rows[self.columns[0]]))


class Port(NamedTuple):
    """One input of an ONNX graph. A dimension that is given by name may have any length."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]
    indices: Mapping[Any, int] | None = None  # If given, the graph looks the values up first. Any other is 0.


class OnnxInput(NamedTuple):
    """How a column enters an ONNX graph, which does in tensors what the encoder does in numpy."""

    ports: Sequence[Port]
    feed: Callable[[Rows], list[NDArray[Any]]]  # what a user would give the ports, for some stored rows
    trace: Callable[..., Any]  # from a tensor for each port, to what the encoder's `finish` gives
