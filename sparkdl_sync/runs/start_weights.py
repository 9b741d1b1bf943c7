"""Finds the weights that a run starts from: another run's, or a pretrained model's."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats import model_files
from sparkdl_sync.runs.checkpoints import Checkpoints
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import Location, locate

_CHUNK_BYTES = 2**23


@dataclass(frozen=True)
class StartWeights:
    """A file of weights that every worker can read."""

    file: Location
    classes: tuple[str, ...] | None  # None where they are not known
    source: Location | None = None  # what `file` is yet to be copied from, unless that is the hub
    frozen: Location | None = None  # the parameters that `file` leaves out, if it is a checkpoint's


def for_run(config: RunConfig, run: RunFolder) -> StartWeights | None:
    """Find the weights that a run's workers need. A run that fine-tunes keeps a copy, and needs it to the end."""
    if not config.init_from and not config.is_pretrained and config.domain != "text":
        return None
    has_checkpoint = run.checkpoints.newest(lambda _: None) is not None
    if not config.is_pretrained:
        if has_checkpoint:
            return None
        return (
            _find(config.init_from, config.model)
            if config.init_from
            else StartWeights(_pretrained_copy(config, run), ())
        )
    copy = _pretrained_copy(config, run)
    if has_checkpoint and copy.exists():
        return StartWeights(copy, ())
    if config.init_from:
        found = _find(config.init_from, config.model)
        return StartWeights(copy, found.classes, found.file)
    return StartWeights(copy, (), locate(config.finetune.weights) if config.finetune.weights else None)


def _find(path: str, architecture: str) -> StartWeights:
    """Check what `init_from` names: a run, its model folder, or a .safetensors file such as a checkpoint's."""
    place = locate(path)
    if not place.exists():
        raise UsageError(f"init_from={place} does not exist.{place.suggestion()}")
    if not place.is_dir():
        if not place.name.endswith(".safetensors"):
            raise UsageError(f"init_from={place} is neither a run nor a .safetensors file. Give one of those.")
        return StartWeights(place, None, frozen=Checkpoints(place.parent).frozen_of(place))
    folder = model_folder(place)
    if not model_files.has_model(folder):
        raise UsageError(f"init_from={place} has no exported model. Finish it, or name a file in its checkpoints/.")
    from sparkdl_sync.formats.model_card import read_card  # Slow to import.

    card = read_card(folder)
    if card.architecture != architecture and card.library != "custom":
        raise UsageError(f"init_from={place} is not a {architecture}. Set model={card.architecture}.")
    return StartWeights(folder / model_files.WEIGHTS, tuple(card.classes))


def _pretrained_copy(config: RunConfig, run: RunFolder) -> Location:
    """Give the place where a run that fine-tunes keeps its starting weights. Stored runs depend on this name."""
    source = config.init_from or config.finetune.weights
    name = hashlib.sha256(ascii((config.model, source)).encode()).hexdigest()[:16]
    return run.data / f"pretrained-{name}.safetensors"


def checksums(config: RunConfig) -> dict[str, str | None]:
    """Digest the files of weights that the settings name. One that has gone is left out: a checkpoint replaces it."""
    digests: dict[str, str | None] = {}
    for setting, path in (("init_from", config.init_from), ("finetune.weights", config.finetune.weights)):
        file = locate(path) if path else None
        if file and file.is_dir():
            file = model_folder(file) / model_files.WEIGHTS
        if file and file.exists():
            digests[f"the weights in {setting}"] = f"#{_sha256(file)[:16]}"
    return digests


def model_folder(place: Location) -> Location:
    """Give the model's folder, of a run or of that folder itself."""
    return place if model_files.has_model(place) else place / "model"


def _sha256(file: Location) -> str:
    digest = hashlib.sha256()
    with file.open() as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()
