"""Writes an MLflow model that takes the raw columns. It carries a copy of this package, which does the scoring."""

from __future__ import annotations

import importlib.metadata
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import numpy as np
import pandas as pd
import torch
from mlflow.models import ModelSignature
from mlflow.types.schema import AnyType, Array, ColSpec, Schema
from packaging.requirements import Requirement

import sparkdl_sync
from sparkdl_sync.dataset import encoding_files
from sparkdl_sync.dataset.typed import Feature
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats import model_card, stored_objects
from sparkdl_sync.formats.model_card import Exported
from sparkdl_sync.serving import predictions
from sparkdl_sync.serving.portable import mlflow_scoring
from sparkdl_sync.serving.portable.checking import Written, checked_difference, quiet
from sparkdl_sync.serving.scoring import Scorer
from sparkdl_sync.storage import locate
from sparkdl_sync.tasks.card_columns import column_names, scored_columns

# By Spark's names. MLflow's `long` refuses a null, and its `double` a long, so whole numbers and arrays are `any`.
_INPUT_TYPES = {
    "string": "string",
    "double": "double",
    "float": "double",
    "boolean": "boolean",
    "date": "datetime",
    "timestamp": "datetime",
    "timestamp_ntz": "datetime",
    "binary": "binary",
}
_SCRIPT = f"""import mlflow

from {mlflow_scoring.__name__} import Scoring

mlflow.models.set_model(Scoring())
"""


def write(exported: Exported, rows: Sequence[Any], folder: Path) -> Written:
    """Write the model, and check what MLflow loads from it."""
    card = exported.card
    signature = ModelSignature(_inputs(card), _outputs(card))
    paths = list(sys.path)  # Loading puts the model's copy of this package first.
    try:
        with tempfile.TemporaryDirectory() as work, quiet():
            remarks = _save(exported, signature, Path(work), folder)
            scored = mlflow.pyfunc.load_model(str(folder)).predict(_raw_frame(card, rows))
    finally:
        sys.path[:] = paths
    values = scored["probability" if predictions.has_probabilities(card) else "prediction"].tolist()
    expected = [score.values for score in Scorer(exported, torch.device("cpu")).score(rows)]
    return Written(max(map(checked_difference, values, expected)), remarks)


def _save(exported: Exported, signature: ModelSignature, work: Path, folder: Path) -> list[str]:
    files = locate(work / "model")
    (files / model_card.WEIGHTS).write(exported.weights)
    encoding_files.write(files, exported.files)
    model_card.write_card(files, exported.card)
    (work / "scoring.py").write_text(_SCRIPT)
    python_model: Any = str(work / "scoring.py")
    remarks = []
    if objects := _stored_by_name(exported):
        (files / model_card.OBJECTS).write(objects)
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
    """Store a user's model and transform without a pickle of code, if all of their code is torch's own."""
    if not exported.objects or exported.card.get("code"):
        return None
    try:
        return stored_objects.dumps(exported.objects) if _libraries(exported) <= {"torch"} else None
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


def _inputs(card: dict[str, Any]) -> Schema:
    typed = scored_columns(card)
    given = {feature.column: feature.given_type for feature in typed.features} if typed else {}
    types = {name: _INPUT_TYPES.get(str(given.get(name)), AnyType()) for name in column_names(card)}
    return Schema([ColSpec(kind, name) for name, kind in (types or {"image": "binary"}).items()])


def _outputs(card: dict[str, Any]) -> Schema:
    kind = predictions.prediction_type(card)
    element = kind.removeprefix("array<").removesuffix(">")
    columns = {"prediction": element if element == kind else Array(element)}
    if predictions.has_probabilities(card):
        columns["probability"] = Array("double")
    return Schema([ColSpec(own, name, required=False) for name, own in (columns | {"error": "string"}).items()])


def _raw_frame(card: dict[str, Any], rows: Sequence[Any]) -> pd.DataFrame:
    """Turn stored rows back into columns like the user's."""
    names = column_names(card)
    if typed := scored_columns(card):
        columns: dict[str, Any] = {}
        for each in typed.features:
            cells = [_raw_cell(each, row) for row in rows]
            columns.update(zip(each.columns, np.array(cells).T if each.packed else [cells], strict=True))
        return pd.DataFrame(columns)
    if not names:
        return pd.DataFrame({"image": rows})
    # The columns are joined again, so it does not matter where they are cut.
    return pd.DataFrame([np.array_split(row, len(names)) for row in rows], columns=names)


def _raw_cell(feature: Feature, row: dict[str, Any]) -> Any:
    if feature.kind == "sparse":
        dense = np.zeros(feature.width)
        indices, values = (row[field.name] for field in feature.fields())
        dense[indices] = values
        return dense
    cell = row[feature.stored]
    kind = _INPUT_TYPES.get(str(feature.given_type))
    if cell is None or feature.kind == "image":
        return np.nan if cell is None and kind == "double" else cell
    if feature.kind == "time":
        moment = pd.Timestamp(cell, unit="s")
        return moment.isoformat() if kind == "string" else moment
    if feature.shape:
        return cell if feature.kind == "category" else np.array(cell).reshape(-1, *feature.shape[1:])
    if kind == "boolean":
        return cell in (True, "true")
    return {"string": str, "double": float}.get(str(kind), lambda same: same)(cell)
