"""The weights that a run starts from: another run's, or a pretrained model's."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.formats import model_files
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import Location, locate

_OF_A_TEXT_MODEL = (".safetensors", "model.bin", "config.json", "tokenizer.json", "vocab.txt", ".jinja")


@dataclass(frozen=True)
class StartWeights:
    """A file of weights that every worker can read."""

    file: Location
    classes: tuple[str, ...] | None  # None where they are not known
    source: Location | None = None  # what `file` is yet to be copied from, unless that is the hub
    parts: Sequence[Location] = ()  # all the files of the checkpoint, if `file` is one of them


def pretrained_copy(config: RunConfig, run: RunFolder) -> Location:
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
            digests[f"the weights in {setting}"] = f"#{file.sha256()[:16]}"
    if config.is_of_transformers and (folder := locate(config.model)).is_dir():
        files = sorted(each.name for each in folder.list() if each.name.endswith(_OF_A_TEXT_MODEL))
        digests |= {f"{name} in model": f"#{(folder / name).sha256()[:16]}" for name in files}
    return digests


def model_folder(place: Location) -> Location:
    """Give the model's folder, of a run or of that folder itself."""
    return place if model_files.has_model(place) else place / "model"
