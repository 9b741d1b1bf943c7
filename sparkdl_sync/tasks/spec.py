"""What a task takes from outside its settings: facts of the dataset, and a user's own parts. No torch is imported."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from sparkdl_sync.config import metric_names
from sparkdl_sync.dataset.manifest import Manifest, Table
from sparkdl_sync.dataset.typed import Label, Typed

if TYPE_CHECKING:
    from torch import nn

OutputKind = Literal["classes", "binary", "distribution", "labels", "positions", "regression", "unexplained"]


@dataclass(frozen=True)
class LossUse:
    """How a user's loss is to be called."""

    takes_all_outputs: bool = False  # or else it gets the model's main output alone
    weighs_rows: bool = False  # whether its mean divides by a weight, and not by the number of rows
    ignored_label: int | None = None


@dataclass(frozen=True)
class ModelCall:
    """How a user's model takes its features."""

    masks: Sequence[str] = ()  # the features whose NAME_mask it takes too
    is_positional: bool = False  # for the only feature of a dict, where `forward` has another name for it
    takes_integers: bool = False  # for a list of features, where float32 fails
    taken: Sequence[str] | None = None  # of a step's dict, the part that `forward` takes
    fault: str | None = None  # why a model that a step has trained cannot be applied by itself


@dataclass(frozen=True)
class StepUse:
    """What a user's step gives."""

    trained: Sequence[str] = ()  # the names of its values besides the loss, in training
    validated: Sequence[str] = ()  # and in validation
    # If its loss is a mean over targets that count, such as tokens: about how many a row has.
    targets_in_a_row: float | None = None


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

    classes: Sequence[str]
    class_names: Sequence[str] | None = None
    class_rows: Sequence[int] = ()
    validates_one_class: bool = False  # AUC is then no number
    named_labels: bool = True  # or else a label is its class's number
    exif_orientation: bool = True
    table: Table | None = None
    typed: Typed | None = None
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)  # vocabularies, tokenizers and the like
    own: OwnParts | None = None
    packs_texts: bool | None = None  # for `finetune-text` on CPUs; the driver decides it for a training

    # For a user's own parts, the driver's trial finds these out.
    output_kind: OutputKind = "classes"
    gives_probabilities: bool = False  # whether a binary classifier ends in a sigmoid
    loss_use: LossUse = LossUse()
    call: ModelCall = ModelCall()
    step_use: StepUse = StepUse()
    whole_metrics: bool = True  # or else the validation split is too large, and they are averaged over batches
    input_shape: Sequence[int] = ()  # of one row, as a user's transform leaves it
    merged_rows: int = 0  # the most that one pass may take, if the model treats each row by itself
    derived_buffers: Sequence[str] = ()  # those that follow from the weights alone, where the weights are averaged
    warnings: Sequence[str] = ()
    code: Mapping[str, str] = field(default_factory=dict)  # digests of the user's functions that scoring calls

    @classmethod
    def of(cls, manifest: Manifest, own: OwnParts | None = None) -> TaskSpec:
        """Take the facts of a dataset."""
        are_numbers = manifest.classes == tuple(map(str, range(len(manifest.classes))))
        label = manifest.typed.label if manifest.typed else None
        val_rows = manifest.splits["val"].class_rows
        return cls(
            classes=manifest.classes,
            class_names=manifest.class_names,
            class_rows=() if label and label.kind == "tags" else manifest.splits["train"].class_rows,
            validates_one_class=label is not None and label.kind == "class" and sum(map(bool, val_rows)) == 1,
            named_labels=label.kind != "numbers" and label.has_names if label else not are_numbers,
            exif_orientation=manifest.exif_orientation,
            table=manifest.table,
            typed=manifest.typed,
            own=own,
        )._for_recipe()

    def _for_recipe(self) -> TaskSpec:
        """Let the label decide what a recipe's model predicts. For a user's own, the trial does."""
        label = self.label
        if self.own or label is None or label.kind == "class":
            return self
        if label.kind == "tags":
            return replace(self, output_kind="labels")
        if not label.is_flags:
            return replace(self, output_kind="regression")
        classes = list(map(str, range(label.width)))
        return replace(self, output_kind="distribution" if label.is_one_hot else "labels", classes=classes)

    @property
    def label(self) -> Label | None:
        """The label of a table. A dataset of images has only classes."""
        if self.typed:
            return self.typed.label
        return self.table.described_label() if self.table else None

    @property
    def has_label(self) -> bool:
        """Whether the rows have a label. A user's step needs none."""
        return self.typed is None or self.typed.label is not None

    @property
    def name_of_input(self) -> str:
        """What a step's batch calls the inputs, where they are one tensor."""
        names: Sequence[str] = self.table.features if self.table else ["image"]
        if self.typed:
            names = [name for feature in self.typed.features for name in feature.packed or [feature.name]]
        return names[0] if len(names) == 1 else "features"

    @property
    def has_own_loss(self) -> bool:
        """Whether a user's loss or step takes the place of the default loss."""
        return self.own is not None and bool(self.own.loss or self.own.step)

    @property
    def has_weights(self) -> bool:
        """Whether the rows have weights."""
        return self.typed is not None and self.typed.weight is not None

    @property
    def domain(self) -> Literal["images", "table", "text", "own"]:
        """What a recipe learns from, or that the model is a user's own."""
        if self.own:
            return "own"
        if self.typed is None or self.typed.is_one_image:
            return "images"
        return "table" if self.typed.layout == "table" else "text"

    @property
    def output_count(self) -> int:
        """The outputs that a recipe's model needs."""
        return self.label.width if self.label and not self.classes else len(self.classes)

    @property
    def usual_metrics(self) -> list[str]:
        """The metrics, besides the loss, that are measured without being asked for."""
        if self.output_kind in ("regression", "unexplained"):
            return list(metric_names.OF_NUMBERS) if self.output_kind == "regression" else []
        if self.output_kind == "classes" and self.domain == "images":
            return ["top1", "top5"]
        has_auc = self.domain == "table" and len(self.classes) == 2 and not self.validates_one_class
        return ["top1", "auc"] if has_auc else ["top1"]

    @property
    def possible_metrics(self) -> list[str]:
        """All the metrics that can be measured."""
        on_request = metric_names.OF_CLASSES if self.classes and self.output_kind != "unexplained" else ()
        own = [*self.own.metrics, *self.step_use.validated] if self.own else []
        return list(dict.fromkeys(["loss", "count", *self.usual_metrics, *on_request, *own]))
