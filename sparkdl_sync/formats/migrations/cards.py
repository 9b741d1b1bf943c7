"""A model's card. Before version 3 its columns were a part of its preprocessing, and its outputs several fields."""

from __future__ import annotations

from typing import Any

from sparkdl_sync.config.schema import CUSTOM, TABM
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats.migrations.schemas import schema_of
from sparkdl_sync.formats.migrations.tabular import FORMER_MODEL
from sparkdl_sync.formats.migrations.versions import Content, read_versioned
from sparkdl_sync.storage import Location

VERSION = 3
_KIND_BY_LIBRARY = {CUSTOM: CUSTOM, "transformers": "text", "sparkdl-sync": "table"}


def read(file: Location) -> Content:
    try:
        return read_versioned(file, VERSION, {2: _with_schema})
    except (LookupError, TypeError, ValueError) as error:
        raise UsageError(f"{file} is damaged at {error}. Delete it, and repeat the train command.") from None


def _with_schema(card: Content) -> Content:
    preprocessing = card["preprocessing"]
    described = {"typed": preprocessing.get("columns"), "table": preprocessing.get("table")}
    classes: Any = card.get("label_classes", card["classes"])
    if described["table"] and not card["named_labels"]:
        classes = ()  # Its outputs may be classes, but its label is a number.
    image = {"exif_orientation": preprocessing.get("exif_orientation", True)}
    schema = schema_of(described, classes, image, has_ids=False)
    label = schema["label"] or {}
    outputs = {
        "kind": card["outputs"],
        "form": _form_of(card),
        "classes": card["classes"],
        "class_names": card.get("class_names"),
        "means": label.get("means"),
        "deviations": label.get("deviations"),
    }
    if targets := card.get("step_use", {}).get("targets_in_a_row"):
        card["loss_use"] = card.get("loss_use", {}) | {"weighs_rows": True, "weight_of_a_row": targets}
    return card | {
        "format_version": VERSION,
        "kind": _KIND_BY_LIBRARY.get(card["library"], "images"),
        "architecture": CUSTOM if card["library"] == CUSTOM else card["architecture"],
        "schema": schema,
        "outputs": outputs,
        "tabular": FORMER_MODEL.model_dump() if card["architecture"] == TABM else None,
    }


def _form_of(card: Content) -> str:
    if card["outputs"] in ("regression", "unexplained"):
        return "values"
    is_binary = card["outputs"] not in ("classes", "distribution")
    return "probabilities" if is_binary and card.get("probabilities_out") else "logits"
