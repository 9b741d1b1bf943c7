"""Finds, checks and loads the weights that `init_from` names."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sparkdl_sync.config.schema import CUSTOM, RunConfig
from sparkdl_sync.console import some
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats import encoding_files, model_card, model_files
from sparkdl_sync.runs.checkpoints import Checkpoints
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.runs.start_weights import StartWeights, model_folder
from sparkdl_sync.storage import locate
from sparkdl_sync.tasks.spec import TaskSpec

if TYPE_CHECKING:
    from torch import nn

    from sparkdl_sync.engine.worker import Worker
    from sparkdl_sync.recipes.recipe import Training


def has_checkpoint(run: RunFolder) -> bool:
    return run.checkpoints.newest(lambda _: None) is not None


def find(config: RunConfig) -> StartWeights:
    """Check what `init_from` names: a run, its model folder, or a .safetensors file such as a checkpoint's."""
    place = locate(str(config.init_from))
    if not place.exists():
        raise UsageError(f"init_from={place} does not exist.{place.suggestion()}")
    if not place.is_dir():
        if not place.name.endswith(".safetensors"):
            raise UsageError(f"init_from={place} is neither a run nor a .safetensors file. Give one of those.")
        return StartWeights(place, None, frozen=Checkpoints(place.parent).frozen_of(place))
    folder = model_folder(place)
    if not model_files.has_model(folder):
        raise UsageError(f"init_from={place} has no exported model. Finish it, or name a file in its checkpoints/.")
    card = model_card.read_card(folder)
    if card.architecture not in (config.model, CUSTOM):
        raise UsageError(f"init_from={place} is not a {config.model}. Set model={card.architecture}.")
    return StartWeights(folder / model_files.WEIGHTS, tuple(card.outputs.classes))


def continued(config: RunConfig, spec: TaskSpec, run: RunFolder | None) -> TaskSpec:
    """Weights of the same shape would load, and each id would silently get another's embedding."""
    if not (path := config.init_from):
        return spec
    folder = model_folder(locate(path))
    theirs = model_card.read_card(folder).files if model_files.has_model(folder) else {}
    for name, digest in encoding_files.digests(spec.files).items():
        if theirs.get(name, digest) != digest and name.startswith("vocabulary"):
            raise UsageError(
                f"init_from={path} was trained with other vocabularies than this data has, so its "
                "embeddings do not fit. Train without init_from."
            )
    return spec


def load(model: nn.Module, training: Training, worker: Worker, head: str) -> None:
    """Load a training's start weights, and say which classes are new. `head` names the last layer, if it is known."""
    from sparkdl_sync.tasks.adoption import adopt

    assert training.start_weights is not None
    classes = training.spec.classes
    kept = adopt(model, training.start_weights, classes, head)
    if source := training.config.init_from:
        new = [name for name in classes if name not in kept]
        anew = f", with new weights for {some(new)}" if kept else ", with a new last layer"
        worker.notify(f"Starting from {source}{anew if new else ''}.")
