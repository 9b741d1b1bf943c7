"""Writes an MLflow model that takes the raw columns. It carries a copy of this package, which does the scoring."""

from __future__ import annotations

import importlib.metadata
import sys
import tempfile
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import pandas as pd
import torch
from mlflow.models import ModelSignature
from mlflow.types.schema import AnyType, Array, ColSpec, Schema
from packaging.requirements import Requirement

import sparkdl_sync
from sparkdl_sync.columns import arrays
from sparkdl_sync.columns.column import Cells
from sparkdl_sync.columns.time import TimeColumn
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats import encoding_files, model_card, model_files, stored_objects
from sparkdl_sync.formats.model_card import Exported, ModelCard
from sparkdl_sync.serving.portable import mlflow_scoring
from sparkdl_sync.serving.portable.checking import Written, checked_difference, quiet
from sparkdl_sync.serving.predictor import Predictor
from sparkdl_sync.storage import locate

# By Arrow's names. The rest are `any`, because MLflow's types refuse null whole numbers and times after 2262.
_INPUT_TYPES = {"string": "string", "double": "double", "float": "double", "bool": "boolean", "binary": "binary"}
_OUTPUT_TYPES = {"string": "string", "double": "double", "bool": "boolean"}
_KNOWN_LIBRARIES = {"torch", "transformers", "peft"}
_SCRIPT = f"""import mlflow

from {mlflow_scoring.__name__} import Scoring

mlflow.models.set_model(Scoring())
"""


def write(exported: Exported, cells: Cells, folder: Path) -> Written:
    """Write the model, and check what MLflow loads from it."""
    card = exported.card
    signature = ModelSignature(_inputs(card), _outputs(card))
    paths = list(sys.path)  # Loading puts the model's copy of this package first.
    try:
        with tempfile.TemporaryDirectory() as work, quiet():
            remarks = _save(exported, signature, Path(work), folder)
            scored = mlflow.pyfunc.load_model(str(folder)).predict(_as_given(card, cells))
    finally:
        sys.path[:] = paths
    values = scored["probability" if card.has_probabilities else "prediction"].tolist()
    expected = Predictor(exported, torch.device("cpu"))(cells)["values"].to_pylist()
    return Written(max(map(checked_difference, values, expected)), remarks)


def _save(exported: Exported, signature: ModelSignature, work: Path, folder: Path) -> list[str]:
    files = locate(work / "model")
    (files / model_files.WEIGHTS).write(exported.weights)
    encoding_files.write(files, exported.files)
    model_card.write_card(files, exported.card)
    (work / "scoring.py").write_text(_SCRIPT)
    python_model: Any = str(work / "scoring.py")
    remarks = []
    if objects := _stored_by_name(exported):
        (files / model_files.OBJECTS).write(objects)
    elif exported.objects:
        python_model = mlflow_scoring.Scoring(exported.objects)
        remarks.append("MLflow has pickled your model's classes. Those from a file must be importable where it runs.")
    mlflow.pyfunc.save_model(
        str(folder),
        python_model=python_model,
        artifacts={mlflow_scoring.ARTIFACT: str(files)},
        code_paths=[str(Path(sparkdl_sync.__file__).parent)],
        signature=signature,
        pip_requirements=_requirements(exported),
    )
    return remarks


def _stored_by_name(exported: Exported) -> bytes | None:
    """Store a user's model and transform without a pickle of code, if all of their code is a known library's."""
    computation = exported.card.computation
    is_torchs = getattr(exported.objects.get("transform"), "__module__", "torch").startswith("torch")
    if not exported.objects or not is_torchs or (computation and computation.source):
        return None
    try:
        return stored_objects.dumps(exported.objects) if _libraries(exported) <= _KNOWN_LIBRARIES else None
    except UsageError:
        return None


def _libraries(exported: Exported) -> set[str]:
    """Name the packages that a user's model takes its layers from."""
    layers = exported.objects["model"].modules() if exported.objects else ()
    return {base.__module__.partition(".")[0] for layer in layers for base in type(layer).__mro__[:-1]}


def _requirements(exported: Exported) -> list[str]:
    """Pin what scoring imports to the versions that are installed."""
    ours = map(Requirement, importlib.metadata.requires("sparkdl-sync") or ())
    names = [each.name for each in ours if each.marker is None and each.name != "pyspark"]
    names += ["transformers"] if any(name.startswith("tokenizer") for name in exported.files) else []
    distributions = importlib.metadata.packages_distributions()
    names += [name for library in _libraries(exported) for name in distributions.get(library, ())]
    # A suffix such as +cpu is not on PyPI.
    return [f"{name}=={importlib.metadata.version(name).partition('+')[0]}" for name in sorted(set(names))]


def _input_types(card: ModelCard) -> dict[str, str | None]:
    """Give MLflow's name for the type of each column, or None where any will do."""
    if card.schema.is_image_classes and not card.inputs.features[0].given_type:
        return {card.inputs.sources[0]: "binary"}
    types: dict[str, str | None] = {}
    for feature in card.inputs.features:
        is_plain = len(feature.sources) == 1 and not isinstance(feature, TimeColumn)
        types |= dict.fromkeys(feature.sources, _INPUT_TYPES.get(str(feature.given_type)) if is_plain else None)
    return types


def _inputs(card: ModelCard) -> Schema:
    return Schema([ColSpec(kind or AnyType(), name) for name, kind in _input_types(card).items()])


def _outputs(card: ModelCard) -> Schema:
    depth, element = arrays.nesting(card.prediction_type)
    kind = _OUTPUT_TYPES[str(element)]
    columns = {"prediction": Array(kind) if depth else kind}
    if card.has_probabilities:
        columns["probability"] = Array("double")
    return Schema([ColSpec(own, name, required=False) for name, own in (columns | {"error": "string"}).items()])


def _as_given(card: ModelCard, cells: Cells) -> pd.DataFrame:
    """Give cells in the types that the signature names."""
    columns = {}
    for name, kind in _input_types(card).items():
        values = arrays.dense(cells[name])
        values = values.cast({"boolean": "bool"}.get(kind, kind)) if kind else values
        columns[name] = values.to_pandas(integer_object_nulls=True, timestamp_as_object=True)
    return pd.DataFrame(columns)
