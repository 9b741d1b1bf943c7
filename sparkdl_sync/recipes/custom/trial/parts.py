"""Tries a user's model, loss or step, metrics and transforms on a few rows of the data."""

from __future__ import annotations

import copy
from dataclasses import replace

import torch

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.dataset.manifest import Manifest
from sparkdl_sync.engine.randomness import kept_randomness
from sparkdl_sync.recipes.custom.signature import scoring_code
from sparkdl_sync.recipes.custom.trial.derived_buffers import derived_buffers
from sparkdl_sync.recipes.custom.trial.loss import LossProbe
from sparkdl_sync.recipes.custom.trial.merging import merged_rows
from sparkdl_sync.recipes.custom.trial.optimizer import optimizer_warnings
from sparkdl_sync.recipes.custom.trial.probe import Probe, alignment_warnings, attempt, validation_warnings
from sparkdl_sync.recipes.custom.trial.state import state_warnings
from sparkdl_sync.recipes.custom.trial.step import StepProbe
from sparkdl_sync.storage import Location
from sparkdl_sync.tasks.spec import TaskSpec


def tried(config: RunConfig, spec: TaskSpec, dataset: Location, manifest: Manifest) -> TaskSpec:
    """Complete the spec of a run with a user's parts, with what is found out about them and what to warn of."""
    parts = spec.own
    assert parts is not None
    # Until the outputs are known, they are of a kind that refuses no setting.
    spec = replace(spec, outputs=spec.outputs.changed(kind="classes"))
    probe = (StepProbe if parts.step else LossProbe)(config, spec, dataset, manifest)
    with kept_randomness(), torch.no_grad():
        probe.first_pass()
        probe.note(own=replace(parts, model=copy.deepcopy(parts.model), loss=copy.deepcopy(parts.loss)))
        warnings = [
            *probe.examine(),
            *validation_warnings(probe),
            *attempt("The step fails" if parts.step else "Training fails", lambda: _state_warnings(probe)),
            *optimizer_warnings(parts),
            *alignment_warnings(config, probe.spec),
        ]
        derived = derived_buffers(probe) if config.ema else ()
        # A step, and what was warned of, may depend on the size of a batch.
        merged = merged_rows(probe) if config.may_merge and not (warnings or parts.step) else 0
    code = scoring_code(parts.model, parts.scoring_transform)
    return replace(
        probe.spec, own=parts, warnings=tuple(warnings), code=code, derived_buffers=derived, merged_rows=merged
    )


def _state_warnings(probe: Probe) -> list[str]:
    model = probe.model(training=True)
    return list(state_warnings(probe.parts, lambda: probe.task.loss(model, probe.batch(training=True)).total))
