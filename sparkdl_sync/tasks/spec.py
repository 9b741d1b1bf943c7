"""What a task takes from outside its settings: facts of the dataset, and a user's own parts. No torch is imported."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from sparkdl_sync.columns.classes import ClassColumn
from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.dataset.manifest import Manifest
from sparkdl_sync.formats.computation import Computation
from sparkdl_sync.formats.model_card import LossUse, ModelCall, StepUse
from sparkdl_sync.formats.outputs import Form, Outputs

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class OwnParts:
    """What a user gave to `fit`. What is None has a default. `loss` and `metrics` take (outputs, labels)."""

    model: nn.Module
    loss: Callable[..., Any] | None = None
    optimizer: Callable[..., Any] | None = None
    metrics: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    transform: Callable[..., Any] | None = None
    val_transform: Callable[..., Any] | None = None
    step: Callable[..., Any] | None = None  # in place of `loss`
    model_optimizer: Callable[[nn.Module], Any] | None = None  # in place of `optimizer`, which takes parameters
    kept_in_eval: Sequence[str] = ()  # the model's submodules that stay in evaluation mode
    outputs: Form | None = None  # what the model gives, where the user says
    allow: Collection[str] = ()  # the names of the trial's findings that are meant
    has_micro_batch: bool = False  # whether the user chose the size of a pass
    # A weak reference to the module of which `model` is a copy. It does not travel.
    original: Callable[[], nn.Module | None] | None = field(default=None, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"original": None}

    def optimizer_for(self, model: nn.Module) -> Any:
        """Make the user's optimizer, or give None if there is none."""
        if self.optimizer:
            return self.optimizer(model.parameters())
        return self.model_optimizer(model) if self.model_optimizer else None

    @property
    def scoring_transform(self) -> Callable[..., Any] | None:
        """The transform for validation and scoring."""
        return self.val_transform or self.transform


@dataclass(frozen=True)
class TaskSpec:
    """Describes a task in values that the driver can send to its workers."""

    schema: Schema
    outputs: Outputs
    class_rows: Sequence[int] = ()
    validates_one_class: bool = False  # AUC is then no number
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)  # vocabularies, tokenizers and the like
    own: OwnParts | None = None
    has_members: bool = False  # whether the model, in training, gives members x rows x outputs
    keeps_former_defaults: bool = False  # whether its run was begun by 0.1.0, and goes on as it began

    # For a user's own parts, the driver's trial finds these out, and the outputs.
    loss_use: LossUse = field(default_factory=LossUse)
    call: ModelCall = field(default_factory=ModelCall)
    step_use: StepUse = field(default_factory=StepUse)
    whole_metrics: bool = True  # or else the validation split is too large, and they are averaged over batches
    input_shape: Sequence[int] = ()  # of one row, as a user's transform leaves it
    merged_rows: int = 0  # the most that one pass may take, if the model treats each row by itself
    derived_buffers: Sequence[str] = ()  # those that follow from the weights alone, where the weights are averaged
    warnings: Sequence[str] = ()
    label_map: Sequence[int] = ()  # for each of the dataset's classes, its index among the model's own
    one_pass_reason: str | None = None  # why a step cannot be split into micro-batches
    obstacle_to_sharding: str | None = None  # in the optimizer
    training: Computation = field(default_factory=Computation)  # what the parts compute in training
    scoring: Computation | None = None  # and in scoring

    @classmethod
    def of(cls, manifest: Manifest, own: OwnParts | None = None) -> TaskSpec:
        """Take the facts of a dataset."""
        spec = cls.for_schema(manifest.schema, own)
        has_one_class = type(manifest.schema.label) is ClassColumn
        return replace(
            spec,
            outputs=spec.outputs.changed(class_names=tuple(manifest.class_names or ()) or None),
            class_rows=manifest.splits["train"].class_rows if has_one_class else (),
            validates_one_class=has_one_class and sum(map(bool, manifest.splits["val"].class_rows)) == 1,
        )

    @classmethod
    def for_schema(cls, schema: Schema, own: OwnParts | None = None) -> TaskSpec:
        """Let the label decide what the model predicts."""
        return cls(schema, Outputs.for_label(schema.label), own=own)

    @classmethod
    def for_images(cls, classes: Iterable[object], **fields: Any) -> TaskSpec:
        """Describe images with one class each, where no dataset says more."""
        return replace(cls.for_schema(Schema.of_images(list(map(str, classes)))), **fields)

    def with_classes(self, classes: Sequence[str]) -> TaskSpec:
        """Put the label's classes in another order. There may be more of them, which no row has."""
        assert self.schema.label is not None
        before = self.schema.classes
        rows = dict(zip(before, self.class_rows, strict=False))
        readable = dict(zip(before, self.outputs.class_names or (), strict=False))
        names = tuple(readable.get(name, name) for name in classes) if readable else None
        places = {name: place for place, name in enumerate(classes)}
        return replace(
            self,
            schema=self.schema.changed(label=self.schema.label.changed(classes=tuple(classes))),
            outputs=self.outputs.changed(classes=tuple(classes), class_names=names),
            class_rows=tuple(rows.get(name, 0) for name in classes) if rows else (),
            label_map=[places[before[index]] for index in self.label_map or range(len(before))],
        )

    @property
    def has_label(self) -> bool:
        """Whether the rows have a label. A user's step needs none."""
        return self.schema.label is not None

    @property
    def classes(self) -> tuple[str, ...]:
        """Those of the outputs or else, as for a step whose outputs are unexplained, those of the label."""
        return self.outputs.classes or self.schema.classes

    @property
    def has_own_loss(self) -> bool:
        """Whether a user's loss or step takes the place of the default loss."""
        return self.own is not None and bool(self.own.loss or self.own.step)

    @property
    def has_weights(self) -> bool:
        """Whether the rows have weights."""
        return self.schema.weight is not None

    @property
    def output_count(self) -> int:
        """The outputs that a recipe's model needs."""
        return self.schema.label.width if self.schema.label and not self.classes else len(self.classes)
