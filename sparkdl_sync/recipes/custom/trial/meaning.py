"""Decides what a user's model learns and what form its outputs have, from their shape and from how the parts behave.

A label's type cannot say: Spark ML's are all doubles.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from torch import Tensor
from torch.nn import functional

from sparkdl_sync.columns.classes import TagsColumn
from sparkdl_sync.columns.column import Column
from sparkdl_sync.columns.number_label import NumberLabel
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats.outputs import OutputKind, Outputs, numbered
from sparkdl_sync.recipes.custom.trial.behaviour import (
    LossBehaviour,
    form_of,
    joint_form,
    sample_outputs,
    sample_returned,
)
from sparkdl_sync.recipes.custom.trial.class_order import in_models_order, with_positive_last
from sparkdl_sync.recipes.custom.trial.probe import Fault, Finding, Probe
from sparkdl_sync.torch_private import tensors_in


class ShapeError(UsageError):
    """The outputs cannot predict the label."""


def note_shape(probe: Probe, shape: Sequence[int], ignored: int | None) -> None:
    """Note what the shape of one row's outputs allows. As many outputs as the label has numbers are a regression."""
    spec = in_models_order(probe.spec, probe.parts.model, shape[0] if len(shape) == 1 else 0)
    label = spec.schema.label
    outputs = spec.outputs
    width = math.prod(shape)
    if label and label.is_map:
        _require_map(label, shape, probe.config.image.shape, ignored)
        outputs = _of_positions(outputs.changed(ignored=label.ignored), shape[0] if len(shape) == 3 else 1)
    elif isinstance(label, NumberLabel):
        kind = _kind_of_numbers(label, shape, ignored)
        outputs = _of_positions(outputs, shape[0]) if kind == "positions" else _with_kind(outputs, kind, shape)
    else:
        classes = spec.schema.classes
        has_tags = isinstance(label, TagsColumn)
        if len(shape) > 1 or len(classes) != (width if has_tags else max(width, 2)):
            count = " x ".join(map(str, shape or [1]))
            raise ShapeError(
                f"The model has {count} outputs, and the data has {len(classes)} classes. Give it as many."
            )
        outputs = outputs.changed(kind="labels" if has_tags else _kind_of_class(width), classes=classes)
        spec = with_positive_last(probe.config, replace(spec, outputs=outputs))
        outputs = spec.outputs
    schema = spec.schema
    if label and outputs.are_positions:
        schema = schema.changed(label=label.for_classes(outputs.position_classes))
    form = "values" if outputs.kind == "regression" else form_of(probe, training=False) or "logits"
    probe.note(outputs=outputs.changed(form=form), schema=schema, class_rows=spec.class_rows, label_map=spec.label_map)


def note_behaviour(probe: Probe) -> Iterator[Finding]:
    """Settle what the shape leaves open, or say why it cannot be settled."""
    loss = LossBehaviour(probe, sample_outputs(probe, training=True)) if probe.spec.has_own_loss else None
    if probe.spec.outputs.kind == "regression":
        yield from _settle_numbers(probe, loss)
    elif loss and probe.parts.outputs == "values":
        schema = probe.spec.schema
        if isinstance(schema.label, NumberLabel) and not probe.parts.step:  # The loss has been tried on indices.
            probe.note(schema=schema.changed(label=schema.label.changed(own_type="int64")))
        note_unexplained(probe)
    elif loss and _is_turned_round(probe, loss):
        other, meant = probe.spec.classes
        yield Fault(
            f"The model's one output stands for {meant}, whose label is 1, and the loss lowers it for that class. "
            "Give the loss the label as it is."
            + (f" To have the output stand for {other}, give positive={other!r}." if probe.spec.schema.classes else "")
        )
    elif loss and not probe.parts.outputs and probe.spec.outputs.are_explained:
        yield from _check_rivals(probe, loss)
        yield from _check_direction(probe, loss)
    outputs = probe.spec.outputs
    said = probe.parts.outputs
    if said and outputs.kind != "unexplained":
        if said == "values" and outputs.kind != "regression":
            raise UsageError('The model has an output for each class, so they are no "values". Leave outputs= out.')
        is_fraction = outputs.kind == "regression" and said == "probabilities"
        probe.note(outputs=outputs.changed(form="values" if is_fraction else said))
    elif outputs.form in ("probabilities", "log_probabilities") and outputs.are_explained:
        yield from _check_activation(probe, loss)


def _settle_numbers(probe: Probe, loss: LossBehaviour | None) -> Iterator[Finding]:
    """As many outputs as a label has numbers may predict those, or flags, or a distribution over classes."""
    label = probe.spec.schema.label
    assert isinstance(label, NumberLabel)
    said = probe.parts.outputs
    if said == "values":
        return
    if label.is_within_0_and_1 and _note_chances(probe, label, loss):
        return
    if said:
        raise UsageError(
            f"The label {label.source} does not lie between 0 and 1, so the model gives no {said}. Leave outputs= out."
        )
    if loss is None or (loss.is_known and loss.draws_to_labels()):
        return
    if probe.parts.step:
        note_unexplained(probe)
    elif loss.is_known and not probe.spec.keeps_former_defaults:
        probe.note(outputs=probe.spec.outputs.changed(form="other"))
        yield (
            f"The loss does not draw the outputs towards {label.source} itself, so they are predicted as they are, and "
            'no val_rmse is measured. If they do predict it, give outputs="values".'
        )


def _note_chances(probe: Probe, label: NumberLabel, loss: LossBehaviour | None) -> bool:
    """Note the outputs for a label between 0 and 1, if they stand for probabilities."""
    said = probe.parts.outputs
    given = sample_outputs(probe, training=False)
    form = form_of(probe, training=False)
    is_joint = given.ndim == 2 and joint_form(given) is not None
    if loss is None:
        # With a list of features, a label as wide as the outputs is a regression unless the user says otherwise.
        are_chances = label.is_flags and probe.spec.schema.layout != "joined"
        is_joint |= label.is_one_hot and form is None
    elif loss.is_known:
        is_joint |= given.ndim == 2 and loss.ignores_shift() and not loss.draws_to_labels()
        taken = loss.beyond(_flags(loss))
        are_chances = taken == "logits" or (taken == "probabilities" and form is not None) or (is_joint and not form)
    else:
        are_chances = form is not None  # A step may take its loss before the model's last activation.
    if not (are_chances or said):
        return False
    kind: OutputKind = "distribution" if is_joint else "labels" if label.width > 1 else "binary"
    if not (is_joint or label.is_whole):
        kind = "regression"
        form = "values" if form else None
    probe.note(outputs=_with_kind(probe.spec.outputs, kind, given.shape[1:]).changed(form=form or "logits"))
    return True


def _is_turned_round(probe: Probe, loss: LossBehaviour) -> bool:
    """Without `outputs=`, a step's output need not predict the label at all."""
    is_prediction = probe.spec.outputs.kind == "binary" and (probe.parts.outputs or not probe.parts.step)
    return bool(is_prediction) and loss.is_known and loss.favours(1 - _flags(loss))


def _check_rivals(probe: Probe, loss: LossBehaviour) -> Iterator[Finding]:
    """The first of several heads predicts, unless one is called logits. It must be the one that counts most."""
    returned = sample_returned(probe, training=True)
    if hasattr(returned, "logits") or (isinstance(returned, Mapping) and "logits" in returned):
        return
    alike = (each for each in tensors_in(returned)[1:] if each.shape == loss.outputs.shape)
    for rival in (LossBehaviour(probe, each) for each in alike):
        if rival.is_known and rival.favours(_flags(rival)) and rival.strength > 1.2 * loss.strength:
            yield Fault(
                "Predictions come from the first tensor that the model returns, and the loss counts a later one for "
                'more. Return that one first. If the first does predict, give outputs="logits".'
            )


def _check_direction(probe: Probe, loss: LossBehaviour) -> Iterator[Finding]:
    """A loss for classes must raise the output of a row's own class, against all the others."""
    outputs = probe.spec.outputs
    label = probe.spec.schema.label
    has_spare_outputs = (
        isinstance(label, NumberLabel) and outputs.take_softmax and label.range[1] + 1 < len(outputs.classes)
    )
    are_all_classes = not has_spare_outputs or outputs.form != "logits" or loss.ignores_shift()
    if loss.is_known and loss.favours(_flags(loss)) and are_all_classes:
        if outputs.take_softmax and loss.is_linear(_flags(loss)) and form_of(probe, training=True) is None:
            yield Fault(
                "The loss takes log-probabilities, as NLLLoss does, and the model gives logits, so it would fall "
                'without end. End the model in log_softmax, or use cross-entropy. If meant, give outputs="logits".'
            )
        return
    is_plausible = bool(probe.spec.schema.classes or (label and label.is_map)) or outputs.form != "logits"
    if not probe.parts.step:
        yield Fault(
            "The loss does not raise the output of a row's own class above all others, so the highest would not be "
            "its prediction. Let the model return the scores of the classes first, with the highest for the likeliest. "
            'If it does, give outputs="logits". To have the outputs predicted as they are, give outputs="values".'
        )
    elif loss.is_known or not is_plausible:
        note_unexplained(probe)


def _check_activation(probe: Probe, loss: LossBehaviour | None) -> Iterator[Finding]:
    """Keep an activation from being applied twice in training, or not at all."""
    outputs = probe.spec.outputs
    trained = form_of(probe, training=True)
    if loss is None and probe.spec.keeps_former_defaults:
        probe.note(outputs=outputs.changed(form="logits"))
        if outputs.form == "probabilities":
            yield "This run took the model's probabilities for logits, and goes on so. Train it again in a new folder."
    elif loss is None and trained != outputs.form:
        usual = "CrossEntropyLoss" if outputs.take_softmax or outputs.are_positions else "BCEWithLogitsLoss"
        yield Fault(f"The model gives {outputs.form} in evaluation mode only. Give its loss, as in loss=nn.{usual}().")
    elif loss and loss.is_known and trained == "probabilities" and loss.applies_activation(_flags(loss)):
        yield Fault(
            "The model gives probabilities, and the loss takes logits, so a softmax or a sigmoid is applied twice. "
            'Take it out of the model. To train as it is, give outputs="probabilities".'
        )


def _flags(loss: LossBehaviour) -> Tensor:
    """Give, in the shape of the outputs, 1 for each that its row's label names, and 0 for the others."""
    given = loss.outputs
    if loss.labels.numel() == given.numel():
        return loss.labels.reshape(given.shape).clamp(0, 1).round().float()
    indices = loss.labels.reshape(len(given), *given.shape[2:]).long().clamp(0, given.shape[1] - 1)
    return functional.one_hot(indices, given.shape[1]).movedim(-1, 1).float()


def note_unexplained(probe: Probe) -> None:
    probe.note(outputs=probe.spec.outputs.changed(kind="unexplained", form="values", classes=()))


def _with_kind(outputs: Outputs, kind: OutputKind, shape: Sequence[int]) -> Outputs:
    has_classes = kind in ("classes", "binary", "distribution") or (kind == "labels" and len(shape) == 1)
    return outputs.changed(kind=kind, classes=numbered(max(math.prod(shape), 2)) if has_classes else ())


def _of_positions(found: Outputs, channels: int) -> Outputs:
    return found.changed(kind="positions", classes=(), position_classes=max(2, channels), has_one_channel=channels == 1)


def _require_map(label: Column, shape: Sequence[int], size: tuple[int, int], ignored: int | None) -> None:
    if tuple(shape[-2:]) != size or len(shape) > 3:
        raise ShapeError(
            f"The model gives {' x '.join(map(str, shape or [1]))} outputs for a row, and {label.source} needs "
            f"classes x {size[0]} x {size[1]}. Put the classes first, or resize with functional.interpolate."
        )
    if ignored is not None and label.ignored not in (None, ignored):
        raise ShapeError(
            f"The loss does not leave out the value {label.ignored} of {label.source}. "
            f"Give it ignore_index={label.ignored}, or leave loss= out."
        )


def _kind_of_class(width: int) -> OutputKind:
    return "classes" if width > 1 else "binary"


def _kind_of_numbers(label: NumberLabel, shape: Sequence[int], ignored: int | None) -> OutputKind:
    width = math.prod(shape)
    if width == label.width:
        return "regression"
    has_positions = len(shape) > 1 and math.prod(shape[1:]) == label.width
    if not label.is_whole or not (has_positions or (label.width == 1 and len(shape) < 2)):
        raise ShapeError(f"The model has {width} outputs, and the label {label.source} needs {label.width}.")
    classes = shape[0] if has_positions else width
    if not all(0 <= end < max(classes, 2) or end == ignored for end in label.range):
        raise ShapeError(
            f"The label {label.source} runs from {label.range[0]:g} to {label.range[1]:g}, and the "
            f"model has {classes} outputs. Number the classes from 0, or give it one output for regression."
        )
    return "positions" if has_positions else _kind_of_class(width)
