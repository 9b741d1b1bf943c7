"""Decides which of two classes is the positive one, that precision, recall and F1 are about. No torch is imported."""

from __future__ import annotations

from collections.abc import Sequence

from sparkdl_sync.columns import number_text, spelling
from sparkdl_sync.columns.classes import ClassColumn
from sparkdl_sync.columns.number_label import NumberLabel
from sparkdl_sync.config import metric_names
from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.console import count, some
from sparkdl_sync.errors import UsageError
from sparkdl_sync.tasks.spec import TaskSpec


def positive_class(config: RunConfig, spec: TaskSpec) -> str | None:
    """Give the class that the settings name; or else True or 1; or else the rarer one; or else the second."""
    classes = _possible_classes(spec)
    if config.positive is not None:
        return _named(config.positive, classes, spec)
    if spec.keeps_former_defaults or len(classes) != 2:
        return spec.outputs.positive_class
    first, second = classes
    rows = dict(zip(spec.classes, spec.class_rows, strict=False))
    for name, other in ((second, first), (first, second)):
        if _value(name) == "1":
            if _value(other) not in ("0", "-1") and rows.get(name, 1) > rows.get(other, 0):
                _refuse_to_decide_by(config, name, other)
            return name
    return first if rows.get(first, 0) < rows.get(second, 0) else second


def _possible_classes(spec: TaskSpec) -> Sequence[str]:
    """For labels of 1 and 2 a user's model has a third output, which no row has."""
    label = spec.schema.label
    if not spec.outputs.choose_class:
        return ()
    if isinstance(label, NumberLabel) and spec.outputs.predict_index and label.range[1] - label.range[0] == 1:
        ends = [f"{end:.0f}" for end in label.range]
        return ends if set(ends) <= set(spec.classes) else spec.classes
    return spec.classes


def _named(given: str, classes: Sequence[str], spec: TaskSpec) -> str:
    if len(classes) != 2:
        found = count(len(classes), "class", "classes") if classes else "no single class for a row"
        raise UsageError(f"positive={given} chooses one of two classes, and this run has {found}. Leave it out.")
    label = spec.schema.label
    key = label.key if isinstance(label, ClassColumn) else _value
    readable = dict(zip(spec.outputs.classes, spec.outputs.names, strict=False))
    for spelt in (str, key, _value):
        matches = [name for name in classes if spelt(given) in (spelt(name), spelt(readable[name]))]
        if len(matches) == 1:
            return matches[0]
    raise UsageError(f"positive={given} names no class. Give one of {some(classes)}.")


def _value(name: str) -> str:
    """Spell a number or a truth in one way, so that 1, 1.0 and True are equal."""
    truth = spelling.TRUTHS.get(spelling.loose(name))
    return number_text.canonical(name if truth is None else str(truth)) or name


def _refuse_to_decide_by(config: RunConfig, one: str, other: str) -> None:
    """Beside another code, a 1 that most rows have may well mean "normal". No model is chosen or passed on a guess."""
    for name in (config.best_metric, *config.require.bounds()):
        if name and metric_names.short_name(name) in metric_names.OF_ONE_OF_TWO:
            raise UsageError(
                f"{config.named_metrics[name]} may be about the class {one} or the class {other}. "
                f"Set positive={other} or positive={one}."
            )
