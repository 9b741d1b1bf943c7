"""A search's folder: what each trial was given, in search.json, and how it has turned out, in its own run."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.errors import CollapsedError, DivergedError, RequirementError
from sparkdl_sync.record import Record
from sparkdl_sync.runs.events import read_events
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.runs.goals import Goals
from sparkdl_sync.storage import Location

FORMAT_VERSION = 1
_BY_ERROR = {DivergedError.kind: "diverged", CollapsedError.kind: "collapsed", RequirementError.kind: "unmet"}


class Proposal(Record):
    values: dict[str, Any]
    hurdles: list[tuple[float, float]]

    @property
    def settings(self) -> dict[str, Any]:
        return self.values | {"hurdles": self.hurdles}


class SearchFile(Record):
    format_version: int = FORMAT_VERSION
    definition: dict[str, Any]  # all that the trials share
    trials: list[Proposal] = []  # noqa: RUF012
    best: str | None = None  # the winner's folder, once all have ended


class Outcome(NamedTuple):
    state: str  # "waiting", a run's state, "pruned", or why it has no model
    metrics: Mapping[str, float]
    curve: list[tuple[float, dict[str, float]]]  # the part of its epochs that was done, and the metrics then

    @property
    def has_model(self) -> bool:
        return self.state in ("succeeded", "pruned")

    @property
    def is_final(self) -> bool:
        return self.has_model or self.state in _BY_ERROR.values()

    def value(self, metric: str) -> float:
        return self.metrics.get(metric, math.nan)


def folder_of(out: Location, number: int) -> RunFolder:
    return RunFolder(out / f"trial-{number:03d}")


def outcome_of(folder: RunFolder) -> Outcome:
    if not folder.is_started():
        return Outcome("waiting", {}, [])
    status = folder.status()
    config = folder.config()
    validations = [event["metrics"] for event in read_events(folder.events_file) if event["kind"] == "validation"]
    curve = [(epoch / config.epochs, metrics) for epoch, metrics in enumerate(validations, 1)]
    state = _BY_ERROR.get(status["error_kind"], status["state"])
    if state == "succeeded" and status["stopped_early"] and _has_missed(config, curve, status["metrics"]):
        state = "pruned"
    has_result = state in ("succeeded", "pruned", "unmet")
    return Outcome(state, status["metrics"] if has_result else {}, curve)


def _has_missed(config: RunConfig, curve: list[tuple[float, dict[str, float]]], metrics: Mapping[str, float]) -> bool:
    """Tell a run that a hurdle has stopped from one whose patience ran out."""
    name = str(config.best_metric)
    sign = 1 if Goals(config).higher_is_better(name) else -1
    return any(sign * metrics[name] < sign * value for part, value in config.hurdles if part <= curve[-1][0])
