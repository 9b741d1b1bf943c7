"""What the driver asks of each worker, as plain values.

The driver imports this module and must not import torch, so each job only names its entry point.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.dataset.manifest import Manifest
from sparkdl_sync.engine.comm.placement import Placement
from sparkdl_sync.formats.model_card import Exported
from sparkdl_sync.recipes.recipe import Recipe, Training
from sparkdl_sync.runs.checkpoints import Checkpoint
from sparkdl_sync.runs.messages import Send
from sparkdl_sync.schedule.footprint import Footprint, Memory
from sparkdl_sync.storage import Location
from sparkdl_sync.tasks.spec import TaskSpec
from sparkdl_sync.worker.importing import garbage_collection_paused

if TYPE_CHECKING:
    from sparkdl_sync.serving.comparison import Rival
    from sparkdl_sync.serving.large_models import InStorage


class Job:
    """Work for a gang. The driver pickles it, and every worker runs it."""

    # The function of (job, placement, send) that does the work, as MODULE:NAME.
    entry: ClassVar[str]
    # Whether it is a user's function, to which neither a run's settings nor our tuning of a worker apply.
    own_loop: ClassVar[bool] = False
    # Whether its result is of JSON's types. Any other is pickled, and its task must vouch for it.
    returns_json: ClassVar[bool] = False

    def execute(self, placement: Placement, send: Send) -> Any:
        """Do one worker's part, and give its result. `send` carries messages to the driver."""
        with garbage_collection_paused():
            function = pkgutil.resolve_name(self.entry)
        return function(self, placement, send)


@dataclass(frozen=True)
class TrainingJob(Training, Job):
    """Trains a run from its checkpoint to its end, and says how the model has turned out."""

    entry = "sparkdl_sync.worker.entries:train"
    returns_json = True

    recipe: Recipe
    checkpoint: Checkpoint | None
    rival: Rival | None = None
    memory: Memory | None = None  # as a launcher has it


@dataclass(frozen=True)
class EvaluationJob(Job):
    """Measures an exported model on a split, and gives the metrics."""

    entry = "sparkdl_sync.worker.entries:evaluate"
    returns_json = True

    config: RunConfig
    dataset: Location
    manifest: Manifest
    split: str
    model: Exported | InStorage
    spec: TaskSpec
    label_map: Sequence[int]


@dataclass(frozen=True)
class TimingJob(Job):
    """Times a few steps of loading, computing and exchange, for a forecast."""

    entry = "sparkdl_sync.worker.timing:measure"
    returns_json = True

    config: RunConfig
    dataset: Location
    manifest: Manifest
    spec: TaskSpec
    recipe: Recipe
    footprint: Footprint
    memory: Memory | None = None


@dataclass(frozen=True)
class DoctorJob(Job):
    """Checks a sum over the ring, and gives the name of the worker's device."""

    entry = "sparkdl_sync.worker.entries:examine"
    returns_json = True

    backend: str


@dataclass(frozen=True)
class FunctionJob(Job):
    """Calls a user's function once the back end is initialised, and gives what it returns."""

    entry = "sparkdl_sync.worker.entries:call"
    own_loop = True

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    backend: str
    run: Location | None = None  # whose working folder the function runs in
    restarts: int = 0
