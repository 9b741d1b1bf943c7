"""Saves a stage as Spark's own metadata, with its weights and its objects in files beside that."""

from __future__ import annotations

import re
from typing import Any

from pyspark.ml.util import DefaultParamsReader, DefaultParamsWriter, MLReader, MLWriter
from pyspark.sql import SparkSession

from sparkdl_sync.formats import encoding_files, model_card, model_files, stored_objects
from sparkdl_sync.formats.migrations import stages
from sparkdl_sync.formats.migrations.versions import read_versioned
from sparkdl_sync.serving.export import read_exported
from sparkdl_sync.storage import Location, locate
from sparkdl_sync.storage.default_file_system import on_default_file_system
from sparkdl_sync.storage.filesystem import Content
from sparkdl_sync.storage.receipts import Receipt
from sparkdl_sync.storage.replacing import Output, remove_own, require_replaceable

_OWN_FOLDER = "sparkdl-sync"
# Every path in a saved stage. Spark 3 and Spark 4 name the metadata's file differently.
_STAGE_PATH = re.compile(
    r"metadata/(_SUCCESS|part-\d+(-[0-9a-f-]{36}-c\d+\.txt)?)?"
    rf"|{_OWN_FOLDER}/(stage\.json|model\.json|model\.safetensors|module\.pt)?"
    rf"|{_OWN_FOLDER}/{encoding_files.FOLDER}/({encoding_files.NAME})?"
)
_STAGE = Output("a saved stage", kind="stage", marker=_OWN_FOLDER)


def _located(path: str) -> Location:
    """Find a path as Spark does: without a scheme it is on Hadoop's default file system, from the user's home."""
    advice = "Give a URI on another store, such as hdfs://NAME/."
    on_hadoop = None if ":/" in path else on_default_file_system(path, advice)
    return on_hadoop or locate(path)


def _spark() -> Any:
    session = SparkSession.active()
    return session if "connect" in type(session).__module__ else session.sparkContext


def _is_plain(value: Any) -> bool:
    """Tell whether Spark's metadata, which is JSON, can hold a value."""
    if isinstance(value, (dict, list)):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, (str, int, float))


class Writer(MLWriter):
    """Saves a stage, and replaces nothing but an earlier saved stage."""

    def __init__(self, stage: Any) -> None:
        super().__init__()
        self._stage = stage

    def save(self, path: str) -> None:
        """Save the stage. Spark's own method would delete whatever is at the path, given `overwrite()`."""
        self.saveImpl(path)

    def saveImpl(self, path: str) -> None:
        """Write the metadata, the weights and the objects. Our own marker is written last."""
        stage = self._stage
        place = _located(path)
        folder = place / _OWN_FOLDER
        # Without overwrite(), Spark lets a stage be saved beside other files.
        replaces = self.shouldOverwrite or folder.exists() or (place / "metadata").exists()
        if replaces:
            require_replaceable(place, _STAGE, overwrite=self.shouldOverwrite, overwrite_option=".write().overwrite()")
        place.require_writable()
        given = {param.name: value for param, value in stage._paramMap.items()}
        plain = {name: value for name, value in given.items() if _is_plain(value)}
        exported = getattr(stage, "exported", None)
        objects = exported.objects if exported else {name: value for name, value in given.items() if name not in plain}
        files: dict[str, Content] = {model_files.OBJECTS: stored_objects.dumps(objects)} if objects else {}
        if exported:
            weights = exported.weights  # A very large model may be read from the very folder that is replaced.
            files[model_files.WEIGHTS] = weights if isinstance(weights, bytes) else list(weights)
        access = folder.chosen_access()
        if replaces:
            remove_own(place, _STAGE_PATH.fullmatch)
        # With no parameters given, Spark would write them all, objects too.
        DefaultParamsWriter.saveMetadata(stage, path, _spark(), paramMap=plain | {"errorCol": stage._given("errorCol")})
        folder.make_private_folder()
        if access:
            folder.grant(access)
        for name, content in files.items():
            (folder / name).write(content)
        if exported:
            encoding_files.write(folder, exported.files)
            model_card.write_card(folder, exported.card)
            model_card.say_carried(place, exported.card.carried_columns(exported.card.schema))
        (folder / "stage.json").write_json({"format_version": stages.VERSION})
        Receipt(place, _STAGE.kind).record(_STAGE_PATH.fullmatch)


class Reader(MLReader[Any]):
    """Loads a saved stage of one class."""

    def __init__(self, kind: type) -> None:
        super().__init__()
        self._kind = kind

    def load(self, path: str) -> Any:
        """Load the stage at `path`, with its weights or its objects."""
        folder = stages.find(_located(path) / _OWN_FOLDER, path)
        stage = self._kind()
        metadata = DefaultParamsReader.loadMetadata(path, _spark(), f"{self._kind.__module__}.{self._kind.__name__}")
        read_versioned(folder / "stage.json", stages.VERSION)
        stage._resetUid(metadata["uid"])
        DefaultParamsReader.getAndSetParams(stage, metadata)
        if model_files.has_model(folder):
            stage.exported = read_exported(folder)
        elif (folder / model_files.OBJECTS).exists():
            stage.setParams(**stored_objects.loads((folder / model_files.OBJECTS).read()))
        return stage
