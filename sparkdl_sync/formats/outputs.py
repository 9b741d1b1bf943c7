"""What a model gives. It is decided once, and metrics, scoring and every export read it from here."""

from __future__ import annotations

from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from sparkdl_sync.columns.classes import ClassColumn, TagsColumn
from sparkdl_sync.columns.column import Column
from sparkdl_sync.columns.number_label import NumberLabel
from sparkdl_sync.record import Record

# `tasks/outputs.py` describes each kind, and has its arithmetic.
OutputKind = Literal["classes", "binary", "distribution", "labels", "positions", "regression", "unexplained"]
# A regression's outputs are "other" where its loss does not draw them towards the label, as with the log of a rate.
Form = Literal["logits", "probabilities", "log_probabilities", "values", "other"]


class Outputs(Record):
    kind: OutputKind = "unexplained"
    form: Form = "values"
    classes: tuple[str, ...] = ()  # in their order
    class_names: tuple[str, ...] | None = None  # readable ones, if the classes are not
    positive: str | None = None  # of two classes, the one that precision, recall and F1 are about
    thresholds: tuple[float, ...] | None = None  # A row gets the class whose probability is highest over its threshold.
    position_classes: int = 0  # how many there are, for a class at each position
    has_one_channel: bool = False  # whether a position has one output, for the second of two classes
    keeps_masks: bool = False  # or else a loss of one channel gets them as floats, in the shape of the outputs
    ignored: int | None = None  # the label of the positions that do not count
    # A regression that has these gives each number less its mean, over its deviation.
    means: tuple[float, ...] | None = None
    deviations: tuple[float, ...] | None = None
    # One that has a power has the Tweedie loss, or at 1 Poisson's, and gives the log of each number over its mean.
    power: float | None = None
    quantile: float | None = None  # the one that it predicts, in place of the mean

    @classmethod
    def for_label(cls, label: Column | None) -> Self:
        """Give the outputs with which a recipe's model predicts a label."""
        if isinstance(label, ClassColumn):
            kind: OutputKind = "labels" if isinstance(label, TagsColumn) else "classes"
            return cls(kind=kind, form="logits", classes=label.classes)
        if not isinstance(label, NumberLabel):
            return cls()
        if not label.is_flags:
            return cls(kind="regression", means=label.means, deviations=label.deviations)
        return cls(kind="distribution" if label.is_one_hot else "labels", form="logits", classes=numbered(label.width))

    @property
    def names(self) -> tuple[str, ...]:
        """What the classes are called in a report."""
        return self.classes and (self.class_names or self.classes)

    @property
    def positive_class(self) -> str | None:
        """Where none of two classes is stored as positive, the second is."""
        is_unsaid = self.positive is None and self.choose_class and len(self.classes) == 2
        return self.classes[1] if is_unsaid else self.positive

    @property
    def positive_index(self) -> int | None:
        return None if self.positive_class is None else self.classes.index(self.positive_class)

    @property
    def are_explained(self) -> bool:
        """Whether it is known how they predict the label."""
        return self.kind != "unexplained" and self.form != "other"

    @property
    def are_numbers(self) -> bool:
        """Whether they predict a label of numbers, in its own units."""
        return self.kind == "regression" and self.form != "other"

    @property
    def are_flags(self) -> bool:
        """Whether each says by itself if a row has some label."""
        return self.kind == "labels"

    @property
    def are_positions(self) -> bool:
        """Whether each pixel or step is given a class."""
        return self.kind == "positions"

    @property
    def take_softmax(self) -> bool:
        """Whether a row has one output for each class."""
        return self.kind in ("classes", "distribution")

    @property
    def choose_class(self) -> bool:
        """Whether each row is given one class."""
        return self.take_softmax or self.kind == "binary"

    @property
    def predict_index(self) -> bool:
        """Whether a row's label is the index of its class."""
        return self.kind in ("classes", "binary")

    def choices(self, probabilities: ArrayLike) -> Any:
        """Give the index of the predicted class, for one row or for each of several."""
        return np.divide(probabilities, self.thresholds or 1).argmax(-1)

    def prediction_type(self, label: Column | None) -> pa.DataType:
        """A prediction has the type that the label had, as far as it can."""
        if self.are_flags:
            return pa.list_(pa.string() if isinstance(label, ClassColumn) else pa.float64())
        if self.choose_class and isinstance(label, ClassColumn):
            return pa.bool_() if label.type == "boolean" else pa.type_for_alias(label.type)
        if self.choose_class:
            is_truth = isinstance(label, NumberLabel) and label.own_type == "bool" and not label.shape
            return pa.bool_() if is_truth and len(self.classes) == 2 else pa.float64()
        return pa.float64() if self.kind == "regression" and label and label.width == 1 else pa.list_(pa.float64())


def numbered(classes: int) -> tuple[str, ...]:
    """Name classes by their indices."""
    return tuple(map(str, range(classes)))
