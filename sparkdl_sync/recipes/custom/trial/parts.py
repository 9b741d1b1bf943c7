"""Tries a user's model, loss or step, metrics and transforms on a few rows of the data."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.console import one_line
from sparkdl_sync.dataset.manifest import Manifest
from sparkdl_sync.engine.copying import copied
from sparkdl_sync.engine.randomness import kept_randomness
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats.computation import Computation
from sparkdl_sync.formats.model_card import Preprocessing, scored_columns
from sparkdl_sync.recipes.custom.identity.scoring import scoring_computation
from sparkdl_sync.recipes.custom.trial.derived_buffers import derived_buffers
from sparkdl_sync.recipes.custom.trial.identity import training_computation
from sparkdl_sync.recipes.custom.trial.loss import LossProbe
from sparkdl_sync.recipes.custom.trial.merging import merged_rows
from sparkdl_sync.recipes.custom.trial.optimizer import obstacle_to_sharding, optimizer_findings
from sparkdl_sync.recipes.custom.trial.original import original_findings
from sparkdl_sync.recipes.custom.trial.probe import Finding, Probe, alignment_warnings, attempt
from sparkdl_sync.recipes.custom.trial.scoring import note_single_rows, scoring_findings
from sparkdl_sync.recipes.custom.trial.state import state_findings
from sparkdl_sync.recipes.custom.trial.step import StepProbe
from sparkdl_sync.recipes.custom.trial.whole_batch import padding_faults, weighing_faults
from sparkdl_sync.storage import Location
from sparkdl_sync.tasks.spec import OwnParts, TaskSpec

_ALLOWED = ("micro_batch_loss", "padding", "row_mixing", "state")
_FORMS = ("logits", "probabilities", "log_probabilities", "values")


def checked_words(parts: OwnParts) -> OwnParts:
    """Refuse an `outputs` or an `allow` that means nothing."""
    parts = replace(parts, allow=[parts.allow]) if isinstance(parts.allow, str) else parts
    for argument, word, known in [
        ("outputs", parts.outputs, _FORMS),
        *(("allow", each, _ALLOWED) for each in parts.allow),
    ]:
        if word is not None and word not in known:
            raise UsageError(f"{argument}={word!r} is unknown. Give one of {', '.join(map(repr, known))}.")
    return parts


def tried(config: RunConfig, spec: TaskSpec, dataset: Location, manifest: Manifest) -> TaskSpec:
    """Complete the spec of a run with a user's parts, with what is found out about them and what to warn of."""
    parts = spec.own
    assert parts is not None
    # Until the outputs are known, they are of a kind that refuses no setting.
    spec = replace(spec, outputs=spec.outputs.changed(kind="classes"))
    probe = (StepProbe if parts.step else LossProbe)(config, spec, dataset, manifest)
    with kept_randomness(), torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* is not logged|Using a target size")
        probe.first_pass()
        original = parts.original() if parts.original else None
        watched = {} if original is None else {id(each): each for each in original.parameters()}
        probe.note(own=replace(parts, model=copied(parts.model), loss=copy.deepcopy(parts.loss, watched)))
        said = list(_warnings(probe.spec, _findings(probe, original)))
        derived = derived_buffers(probe) if config.ema else ()
        # A step, and what was warned of or allowed, may depend on the size of a batch.
        may_merge = config.may_merge and not (said or parts.allow or parts.step or probe.spec.one_pass_reason)
        merged = merged_rows(probe) if may_merge else 0
        note_single_rows(probe)
        training = training_computation(probe, parts)
        scoring = _scoring(probe, parts)
    micro_batches = (
        1 if spec.keeps_former_defaults or probe.spec.one_pass_reason else config.batch_size // config.micro_batch
    )
    return replace(
        probe.spec,
        own=parts,
        warnings=tuple(said),
        derived_buffers=derived,
        merged_rows=merged,
        step_use=replace(probe.spec.step_use, micro_batches_in_a_batch=micro_batches),
        obstacle_to_sharding=obstacle_to_sharding(parts),
        training=training,
        scoring=scoring,
    )


def _findings(probe: Probe, original: nn.Module | None) -> Iterator[Finding]:
    yield from probe.examine()
    if original is not None:
        yield from original_findings(probe, original)
    yield from attempt("The step fails" if probe.parts.step else "Training fails", lambda: _state_findings(probe))
    yield from scoring_findings(probe)
    yield from optimizer_findings(probe.parts)
    yield from alignment_warnings(probe.config, probe.spec)
    try:
        padding = list(padding_faults(probe))
        yield from padding
        if probe.spec.has_own_loss:
            yield from (each for each in weighing_faults(probe) if not padding)
    except Exception as error:  # It may need the training's own inputs, or a certain number of rows.
        yield f"Whether the loss's micro-batches add up to the whole batch could not be tried ({one_line(str(error))})."


def _warnings(spec: TaskSpec, findings: Iterator[Finding]) -> Iterator[str]:
    """Refuse the first fault that is not allowed. A run of 0.1.0 goes on as it began."""
    assert spec.own is not None
    for finding in findings:
        if isinstance(finding, str):
            yield finding
        elif spec.keeps_former_defaults:
            yield finding.text
        elif finding.name not in spec.own.allow:
            raise UsageError(finding.text + (f' If it is meant, give allow="{finding.name}".' if finding.name else ""))


def _state_findings(probe: Probe) -> list[Finding]:
    model = probe.model(training=True)
    return list(state_findings(probe.parts, lambda: probe.task.loss(model, probe.batch(training=True)).total))


def _scoring(probe: Probe, parts: OwnParts) -> Computation | None:
    """Record what scoring computes, with the settings that a model's card will have."""
    spec = probe.spec
    if spec.call.fault:
        return None
    has_transform = parts.scoring_transform is not None
    inputs = scored_columns(spec.schema, spec.call, has_transform=has_transform)
    image = Preprocessing.of(spec.schema, probe.config.image, has_transform=has_transform).image_settings()
    return scoring_computation(inputs, spec.call, spec.files, image, parts.model, parts.scoring_transform)
