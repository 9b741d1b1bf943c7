"""What some trained weights mean: the columns, vocabularies and classes that they were trained with."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import ConfigDict, ValidationError

from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.config.schema import TABM, Tabular
from sparkdl_sync.dataset.manifest import is_dataset, read_manifest
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats import encoding_files, model_card, model_files
from sparkdl_sync.formats.migrations import runs
from sparkdl_sync.formats.model_card import Exported, ModelCard, Preprocessing
from sparkdl_sync.record import Record
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.runs.start_weights import model_folder
from sparkdl_sync.storage import Location, locate

if TYPE_CHECKING:
    from torch import nn

# A module carries its origin as a string, which survives copying and needs no class of ours to be unpickled.
MARK = "_sparkdl_sync_origin"


class Origin(Record):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    columns: Schema
    files: dict[str, bytes]
    classes: tuple[str, ...] = ()  # in the order of the model's outputs
    preprocessing: Preprocessing = Preprocessing()
    tabular: Tabular | None = None

    @classmethod
    def of(cls, card: ModelCard, files: dict[str, bytes]) -> Origin:
        classes = card.outputs.classes or card.schema.classes
        return cls(
            columns=card.schema, files=files, classes=classes, preprocessing=card.preprocessing, tabular=card.tabular
        )


def at(place: Location) -> Origin | None:
    """Describe a run, its model's folder, or a file of weights that still lies in one of those."""
    if place.name == model_files.WEIGHTS:
        return _exported(place.parent)
    run = RunFolder(place.parent.parent) if place.name.endswith(".safetensors") else None
    if run is None:
        return _exported(model_folder(place)) if place.is_dir() else None
    if place.parent != run.checkpoints.folder or not run.is_started():
        return None
    return _exported(run.model) or _unfinished(run)


def _exported(folder: Location) -> Origin | None:
    if not model_files.has_model(folder):
        return None
    card = model_card.read_card(folder)
    return Origin.of(card, encoding_files.read_checked(folder, card.files))


def _unfinished(run: RunFolder) -> Origin | None:
    origin = recorded(run) or _of_dataset(run)
    if origin is None:
        return None
    config = run.config()
    preprocessing = Preprocessing.of(origin.columns, config.image, has_transform=False)
    return origin.changed(preprocessing=preprocessing, tabular=config.tabular if config.model == TABM else None)


def _of_dataset(run: RunFolder) -> Origin | None:
    record = runs.read(run.root)
    given = locate(record["dataset"])
    for dataset in (run.data / given.name, given):  # The run may have been moved.
        if is_dataset(dataset) and runs.was_trained_on(record, manifest := read_manifest(dataset)):
            files = encoding_files.read(manifest.encoding_root(dataset), manifest.schema.files)
            return Origin(columns=manifest.schema, files=files, classes=manifest.classes)
    return None


def record(run: RunFolder, decided: Origin | None) -> None:
    """Keep the columns with which a run begins, where they follow from another run, which may not last."""
    if decided:
        with run.writing():
            _file(run).write(decided.model_dump_json().encode())
    elif _file(run).exists():  # An earlier command, which trained nothing, has left it.
        _file(run).remove()


def recorded(run: RunFolder) -> Origin | None:
    """Read what `record` has kept."""
    try:
        return Origin.model_validate_json(_file(run).read()) if _file(run).exists() else None
    except ValidationError:
        raise UsageError(f"{_file(run)} is damaged. Restore it from a copy, or give a new run folder.") from None


def _file(run: RunFolder) -> Location:
    return run.data / "origin.json"


def with_mark(model: nn.Module, exported: Exported) -> nn.Module:
    """Let a trained module say what its weights mean, in case it is trained on."""
    vars(model)[MARK] = Origin.of(exported.card, exported.files).model_dump_json()
    return model


def marked(model: nn.Module) -> Origin | None:
    """Read the mark of a module. That of a part counts if the part has vocabularies, which no wrapper can translate."""
    for part in model.modules():
        if MARK in vars(part):
            origin = Origin.model_validate_json(vars(part)[MARK])
            if part is model or any(feature.is_fitted for feature in origin.columns.features):
                return origin
    return None


def unmark(model: nn.Module) -> None:
    """Remove the marks, which further training makes untrue."""
    for part in model.modules():
        vars(part).pop(MARK, None)
