"""model.json: what an exported model is, and how to feed it."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import field
from typing import TYPE_CHECKING, Any, Literal

import pyarrow as pa
from pydantic import TypeAdapter, ValidationError
from pydantic.dataclasses import dataclass

from sparkdl_sync.columns.category import CategoryColumn
from sparkdl_sync.columns.classes import ClassColumn
from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.config.schema import Image, Tabular
from sparkdl_sync.console import say
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats.computation import Computation
from sparkdl_sync.formats.migrations import cards
from sparkdl_sync.formats.model_files import CARD, has_model
from sparkdl_sync.formats.outputs import Outputs
from sparkdl_sync.record import Record
from sparkdl_sync.storage import Location

if TYPE_CHECKING:
    from sparkdl_sync.recipes.recipe import Recipe

# How the `error` of a scored row begins if the fault arose in a user's model or transform.
MODEL_RAISED = "The model or its transform raised "
USUAL_NEW_TOKENS = 256


@dataclass(frozen=True)
class LossUse:
    """How a user's loss is to be called, and how its values, or a step's, add up over micro-batches."""

    takes_all_outputs: bool = False  # or else it gets the model's main output alone
    takes_flat_labels: bool = False  # or else numbers come in the shape of the outputs
    weighs_rows: bool = False  # whether its mean divides by a weight, and not by the number of rows
    weight_of_a_row: float = 1  # about; sums of that scale suit float16 and exact runs
    sum_factor: int | None = None  # If it is a sum and no mean, this undoes the division by the batch's size.
    ignored_label: int | None = None


@dataclass(frozen=True)
class ModelCall:
    """How a user's model takes its features."""

    masks: tuple[str, ...] = ()  # the features whose NAME_mask it takes too
    is_positional: bool = False  # for the only feature of a dict, where `forward` has another name for it
    takes_integers: bool = False  # for a list of features, where float32 fails
    taken: tuple[str, ...] | None = None  # of a step's dict, the part that `forward` takes
    fault: str | None = None  # why a model that a step has trained cannot be applied by itself
    needs_two_rows: bool = False  # as where `squeeze()` would take the dimension of the rows away
    is_random: bool = False  # whether its outputs depend on draws in evaluation mode too


@dataclass(frozen=True)
class StepUse:
    """What a user's step gives."""

    trained: tuple[str, ...] = ()  # the names of its values besides the loss, in training
    validated: tuple[str, ...] = ()  # and in validation
    returns_weight: bool = True  # or else `weight` is a value like any other, as in runs of 0.1.0
    # Of a LightningModule.
    metric_modules: dict[str, str] = field(default_factory=dict)  # the submodule behind each logged metric
    micro_batches_in_a_batch: int = 1  # that share a batch_idx


class Preprocessing(Record):
    """How images are prepared, if there are any. Users read this to feed the plain module themselves."""

    transform: bool = False  # whether a user's own does it instead
    exif_orientation: bool | None = None
    centre_crop_fraction: float | None = None  # None where the whole image is resized
    size: int | tuple[int, int] | None = None  # a square's side, or a height and a width
    interpolation: Literal["bilinear", "bicubic"] | None = None
    mean: tuple[float, float, float] | None = None
    std: tuple[float, float, float] | None = None

    @classmethod
    def of(cls, schema: Schema, settings: Image, *, has_transform: bool) -> Preprocessing:
        if schema.image is None:
            return cls(transform=has_transform)
        return cls(
            transform=has_transform,
            exif_orientation=schema.image.exif_orientation,
            centre_crop_fraction=settings.centre_fraction if settings.centre_crop else None,
            size=settings.size or settings.shape[0],
            **settings.model_dump(include={"interpolation", "mean", "std"}),
        )

    def image_settings(self) -> Image:
        same = self.model_dump(include={"size", "interpolation", "mean", "std"}, exclude_none=True)
        fraction = self.centre_crop_fraction
        return Image(centre_crop=fraction is not None, crop_fraction=fraction, **same)


@dataclass(frozen=True)
class Embedding:
    """Where a model's embedding is taken: at the output of a layer, or at the input of the last."""

    layer: str | None = None


@dataclass(frozen=True, kw_only=True)
class ModelCard:
    format_version: int = cards.VERSION
    kind: str  # the name of its recipe in the registry
    architecture: str
    library: str
    outputs: Outputs = field(default_factory=Outputs)
    schema: Schema
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    files: dict[str, str] = field(default_factory=dict)  # the SHA-256 of each encoding file
    weights: str | None = None  # and that of the weights, which are written first
    step: int = 0
    metrics: dict[str, int | float] = field(default_factory=dict)
    tabular: Tabular | None = None
    # Of a user's own model.
    own_loss: bool = False
    loss_use: LossUse = field(default_factory=LossUse)
    call: ModelCall = field(default_factory=ModelCall)
    step_use: StepUse = field(default_factory=StepUse)
    computation: Computation | None = None  # what its code gave when it was trained
    # Of a model that gives embeddings. No stored card has this.
    embedding: Embedding | None = None
    # Of a language model that is asked for responses. No stored card has this either.
    max_new_tokens: int | None = None

    @functools.cached_property
    def inputs(self) -> Schema:
        """The columns that scoring reads. A step may have had other features too, such as its targets."""
        if self.call.fault:
            raise UsageError(
                f"The model's forward method does not work on its features ({self.call.fault}). "
                "Name its arguments as the features are, or apply run.model yourself."
            )
        return scored_columns(self.schema, self.call, has_transform=self.preprocessing.transform)

    @property
    def has_probabilities(self) -> bool:
        """Whether a row's values are probabilities, of classes or of labels."""
        return not self.embedding and (self.outputs.choose_class or self.outputs.are_flags)

    @property
    def prediction_type(self) -> pa.DataType:
        return pa.string() if self.schema.is_chat else self.outputs.prediction_type(self.schema.label)

    @property
    def results(self) -> pa.Schema:
        """What scoring gives for each row. The values are probabilities, a regression's outputs or an embedding."""
        return pa.schema({"prediction": self.prediction_type, "values": pa.list_(pa.float64()), "error": pa.string()})

    def carried_columns(self, schema: Schema | None) -> list[str]:
        """Name the columns whose values go with the model: the categories of a schema, and a label of names."""
        names = [each.source for each in schema.features if isinstance(each, CategoryColumn)] if schema else []
        label = self.schema.label
        if isinstance(label, ClassColumn) and not self.schema.is_image_classes:
            names.append(label.source)
        return list(dict.fromkeys(names))


@dataclasses.dataclass(frozen=True)
class WeightsFile:
    """Stands for the bytes of weights that are too large to hold beside the model that they are loaded into."""

    file: Location
    size: int

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[bytes]:
        return self.file.chunks()


@dataclasses.dataclass(frozen=True)
class Exported:
    """A model as a plain value, which can travel to executors and outlive its run."""

    recipe: Recipe
    card: ModelCard
    weights: bytes | WeightsFile = field(repr=False)
    # For a user's own: its "model", untrained, and its "transform".
    objects: dict[str, Any] = field(default_factory=dict, repr=False)
    # Its vocabularies and tokenizers, by their names in the folder `encoding`.
    files: dict[str, bytes] = field(default_factory=dict, repr=False)

    @functools.cached_property
    def key(self) -> str:
        digest = hashlib.sha256(_json().dump_json(self.card) + repr(vars(self.recipe)).encode())
        if isinstance(self.weights, bytes):  # The card has the digest of a file.
            digest.update(self.weights)
        return digest.hexdigest()


def scored_columns(schema: Schema, call: ModelCall, *, has_transform: bool) -> Schema:
    """Keep the features that `forward` takes, or that a transform may make those of."""
    features = schema.features
    if call.taken is not None and (schema.image or not has_transform):
        features = tuple(each for each in features if each.name in call.taken or f"{each.name}_mask" in call.taken)
    return Schema(layout=schema.layout, features=features)


def write_card(folder: Location, card: ModelCard) -> None:
    """Write a model's card, after its other files."""
    content = _json().dump_python(card, exclude_none=True)
    for_users = {"classes": card.outputs.classes, "class_names": card.outputs.names}
    (folder / CARD).write_json(content | for_users | {"vocabularies": card.carried_columns(card.schema)})


def read_card(folder: Location) -> ModelCard:
    """Read the card of a whole export."""
    if not has_model(folder):
        raise UsageError(f"{folder.parent} has no exported model. Repeat its train command to finish it.")
    try:
        return _json().validate_python(cards.read(folder / CARD))
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))
        raise UsageError(f"{folder / CARD} is damaged at '{place}'. Delete it, and repeat the train command.") from None


def say_carried(subject: object, columns: Sequence[str]) -> None:
    """Tell a user whose values go wherever a model goes."""
    if columns:
        say(f"{subject} carries the values of these columns, for anyone who gets it to read: {', '.join(columns)}.")


@functools.cache
def _json() -> TypeAdapter[ModelCard]:
    return TypeAdapter(ModelCard)
