"""Trains every run of a sweep that is not finished, side by side, and tabulates them."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.config.sweep import Case
from sparkdl_sync.console import one_line, say
from sparkdl_sync.driver.gangs import GangSource
from sparkdl_sync.driver.side_by_side import Member, train_all
from sparkdl_sync.driver.training import train
from sparkdl_sync.driver.training_plan import TrainingPlan, completed_config, plan_training
from sparkdl_sync.errors import CollapsedError, DivergedError, UsageError
from sparkdl_sync.formats.migrations.runs import ignored
from sparkdl_sync.formats.outputs import Outputs
from sparkdl_sync.report import sweep as view
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import Location
from sparkdl_sync.storage.replacing import require_replaceable, write_unless_refused


@dataclass(frozen=True)
class SweepRun:
    """One case of a sweep with one seed."""

    name: str
    config: RunConfig
    folder: RunFolder
    plan: TrainingPlan


def unfinished(cases: Sequence[Case], dataset: Location, out: Location, workers: int) -> list[SweepRun]:
    """Check every run of a sweep, and list those that are still to be trained.

    First seeds come first, so that a part of a sweep shows every case.
    """
    if out.exists() and (not out.is_dir() or RunFolder(out).is_started()):
        raise UsageError(f"{out} is a file or a single run. Give a folder for the sweep's runs.")
    for name, output in view.OUTPUTS.items():
        require_replaceable(out / name, output)
    runs = []
    for configs in zip(*(case.configs for case in cases), strict=True):
        for case, config in zip(cases, configs, strict=True):
            folder = view.folder_of(out, case, config)
            name = f"{one_line(case.name)}, seed {config.seed}"
            try:
                plan = plan_training(config, dataset, folder.root, min(workers, config.lane_count), None)
            except UsageError as error:
                raise UsageError(f"In the run '{name}': {error}") from None
            if not Outputs.for_label(plan.manifest.schema.label).classes:
                raise UsageError(f"A sweep compares error rates, and {dataset} has no classes. Train each case itself.")
            if not plan.finished and not _would_break_down_again(config, plan):
                runs.append(SweepRun(name, config, folder, plan))
    return runs


def _would_break_down_again(config: RunConfig, plan: TrainingPlan) -> bool:
    """Tell whether a run has diverged or collapsed under these settings, with the defaults that it had then."""
    if not view.breakdown(plan.folder):
        return False
    stored = plan.folder.config()
    begun = stored if "newer defaults" in ignored(plan.folder.root) else None
    return stored == completed_config(plan.recipe, config, plan.manifest, begun)


def sweep(
    cases: Sequence[Case], dataset: Location, out: Location, workers: int, parallel: int | None, gangs: GangSource
) -> tuple[list[view.Row], BaseException | None]:
    """Train a sweep and write its files. Give the table, and the error that left it incomplete, if any.

    A run that diverges or collapses is a result, and no failure.
    """

    def train_one(run: SweepRun, own_gangs: GangSource) -> None:
        try:
            train(run.config, dataset, run.folder.root, run.plan.request.workers, own_gangs)
        except (DivergedError, CollapsedError) as error:
            say(str(error))

    error = None
    if runs := unfinished(cases, dataset, out, workers):
        members = [Member(run.name, run.folder, functools.partial(train_one, run)) for run in runs]
        error = train_all(members, runs[0].plan.request, workers, parallel, gangs)
    rows = view.rows(cases, out)
    files = {"sweep.json": json.dumps(view.facts(rows), indent=1)} | view.files(rows, out.name)
    for name, text in files.items():
        write_unless_refused(out / name, view.OUTPUTS[name], text.encode(errors="replace"))
    return rows, error
