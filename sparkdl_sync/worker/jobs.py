"""What the driver asks of each worker, as plain values. The driver imports this, and so no torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.data.dataset.manifest import Manifest
from sparkdl_sync.runs.checkpoints import Checkpoint
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.runs.model_card import Exported
from sparkdl_sync.runs.start_weights import StartWeights
from sparkdl_sync.storage import Location
from sparkdl_sync.tasks.subject import Subject


@dataclass(frozen=True)
class TrainingJob:
    config: RunConfig
    dataset: Location
    manifest: Manifest
    subject: Subject
    run: RunFolder
    checkpoint: Checkpoint | None
    start_weights: StartWeights | None


@dataclass(frozen=True)
class EvaluationJob:
    config: RunConfig
    dataset: Location
    manifest: Manifest
    split: str
    model: Exported
    label_map: Sequence[int]


@dataclass(frozen=True)
class TimingJob:
    config: RunConfig
    dataset: Location
    manifest: Manifest


@dataclass(frozen=True)
class FunctionJob:
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    backend: str
