"""What a task takes from outside its settings: facts of the dataset, and a user's own parts. No torch is imported."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from sparkdl_sync.data.dataset.manifest import Manifest, Table

if TYPE_CHECKING:
    from torch import nn

OutputKind = Literal["classes", "binary", "regression"]


@dataclass(frozen=True)
class LossUse:
    """How a user's loss is to be called."""

    takes_all_outputs: bool = False  # or else it gets the model's main output alone
    weighs_rows: bool = False  # whether its mean divides by a weight, and not by the number of rows
    ignored_label: int | None = None


@dataclass(frozen=True)
class OwnParts:
    """What a user gave to `fit`. What is None has a default. `loss` and `metrics` take (outputs, labels)."""

    model: nn.Module
    loss: Callable[..., Any] | None = None
    optimizer: Callable[..., Any] | None = None
    metrics: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    transform: Callable[..., Any] | None = None
    val_transform: Callable[..., Any] | None = None

    @property
    def scoring_transform(self) -> Callable[..., Any] | None:
        """The transform for validation and scoring."""
        return self.val_transform or self.transform


@dataclass(frozen=True)
class TaskSpec:
    """Describes a task in values that the driver can send to its workers."""

    classes: Sequence[str]
    class_names: Sequence[str] | None = None
    class_rows: Sequence[int] = ()
    named_labels: bool = True  # or else a label is its class's number
    exif_orientation: bool = True
    table: Table | None = None
    own: OwnParts | None = None

    # For a user's own parts, the driver's trial finds these out.
    output_kind: OutputKind = "classes"
    gives_probabilities: bool = False  # whether a binary classifier ends in a sigmoid
    loss_use: LossUse = LossUse()
    whole_metrics: bool = True  # or else the validation split is too large, and they are averaged over batches
    input_shape: Sequence[int] = ()  # of one row, as a user's transform leaves it
    warnings: Sequence[str] = ()
    code: Mapping[str, str] = field(default_factory=dict)  # digests of the user's functions that scoring calls

    @classmethod
    def of(cls, manifest: Manifest, own: OwnParts | None = None) -> TaskSpec:
        """Take the facts of a dataset."""
        are_numbers = manifest.classes == tuple(map(str, range(len(manifest.classes))))
        return cls(
            classes=manifest.classes,
            class_names=manifest.class_names,
            class_rows=manifest.splits["train"].class_rows,
            named_labels=not are_numbers,
            exif_orientation=manifest.exif_orientation,
            table=manifest.table,
            own=own,
        )
