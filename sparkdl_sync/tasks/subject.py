"""What a task takes from outside its settings: facts of the dataset, and a user's own parts. No torch is imported."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from sparkdl_sync.data.dataset.manifest import Manifest, Table

if TYPE_CHECKING:
    from torch import nn

Kind = Literal["classes", "binary", "regression"]


@dataclass(frozen=True)
class LossUse:
    """How a user's loss is to be called."""

    takes_all_outputs: bool = False  # or else it gets the model's main output alone
    weighs_rows: bool = False  # whether its mean divides by a weight, and not by the number of rows
    ignored_label: int | None = None


@dataclass(frozen=True)
class Parts:
    """What a user gave. What is None has a default. `loss` and `metrics` take (outputs, labels)."""

    model: nn.Module
    loss: Callable[..., Any] | None = None
    optimizer: Callable[..., Any] | None = None
    metrics: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    transform: Callable[..., Any] | None = None
    val_transform: Callable[..., Any] | None = None
    # The driver's trial finds these out.
    kind: Kind = "classes"
    loss_use: LossUse = LossUse()
    whole_metrics: bool = True  # or else the validation split is too large, and they are averaged over batches


@dataclass(frozen=True)
class Subject:
    classes: Sequence[str]
    class_names: Sequence[str] | None = None
    exif_orientation: bool = True
    class_rows: Sequence[int] = ()
    table: Table | None = None
    named_labels: bool = True  # or else a label is its class's number
    parts: Parts | None = None
    input_shape: Sequence[int] = ()  # of one row, as a user's transform leaves it
    warnings: Sequence[str] = ()  # on a user's parts
    code: Mapping[str, str] = field(default_factory=dict)  # digests of the user's functions that scoring calls

    @classmethod
    def of(cls, manifest: Manifest) -> Subject:
        rows = manifest.splits["train"].class_rows
        named = bool(manifest.classes) and manifest.classes != tuple(map(str, range(len(manifest.classes))))
        return cls(manifest.classes, manifest.class_names, manifest.exif_orientation, rows, manifest.table, named)
