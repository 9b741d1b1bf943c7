"""Keeps a pretrained classifier's head, for the classes that it shares with the label."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from sparkdl_sync.columns.classes import ClassColumn
from sparkdl_sync.console import some
from sparkdl_sync.engine.deferred import held
from sparkdl_sync.formats.encoding_files import TRANSFORMER
from sparkdl_sync.formats.outputs import numbered
from sparkdl_sync.tasks.spec import TaskSpec

# Among the fetched weights, this marks those that are not the encoder's.
PREFIX = "head/"


def load(model: nn.Module, weights: Mapping[str, Tensor], spec: TaskSpec) -> str | None:
    """Load what suits the label of any head among `weights`, and say what that is."""
    head = {name.removeprefix(PREFIX): tensor for name, tensor in weights.items() if name.startswith(PREFIX)}
    name, layer = [(name, each) for name, each in model.named_modules() if isinstance(each, nn.Linear)][-1]
    if f"{name}.weight" not in head:
        return None
    config = json.loads(spec.files[TRANSFORMER])
    names = _names(config, len(head[f"{name}.weight"]))
    rows = _rows(names, config, spec)
    if not rows:
        return f"The model's head is for {some(names)}, which the label lacks, so it gets a new one."
    for part, drawn in layer.state_dict().items():
        theirs = head.pop(f"{name}.{part}")
        if (own := held(drawn)) is None:
            continue
        if spec.outputs.means and spec.outputs.deviations:
            means, deviations = map(theirs.new_tensor, (spec.outputs.means, spec.outputs.deviations))
            theirs = (theirs - means) / deviations if part == "bias" else theirs / deviations[:, None]
        merged = own.cpu().clone()
        merged[list(rows)] = theirs[list(rows.values())]
        head[f"{name}.{part}"] = merged
    model.load_state_dict(head, strict=False)
    kept = [f"{names[theirs]} as {spec.classes[ours]}" for ours, theirs in rows.items() if spec.classes]
    return f"Keeping the model's head{f': {some(kept)}' if kept else ''}."


def _names(config: dict[str, Any], count: int) -> list[str]:
    """The library fills in `LABEL_0` and so on for whichever of its two tables was not given."""
    by_id = {int(row): str(name) for row, name in (config.get("id2label") or {}).items()}
    by_label = {int(row): str(name) for name, row in (config.get("label2id") or {}).items()}
    named = by_label | {row: name for row, name in by_id.items() if name != f"LABEL_{row}"}
    return [named.get(row, f"LABEL_{row}") for row in range(count)]


def _rows(names: list[str], config: dict[str, Any], spec: TaskSpec) -> dict[int, int]:
    """Give the pretrained row of each output that has one."""
    as_they_are = {row: row for row in range(len(names))}
    is_regression = config.get("problem_type") == "regression"
    if is_regression or not spec.classes:
        return as_they_are if is_regression and not spec.classes and spec.output_count == len(names) else {}
    label = spec.schema.label
    key = label.key if isinstance(label, ClassColumn) else str
    theirs = {key(name): row for row, name in enumerate(names)}
    ours = tuple(map(key, spec.classes))
    by_name = {row: theirs[name] for row, name in enumerate(ours) if name in theirs}
    # The library's own convention is that a label is the index of its class.
    are_indices = len(ours) == len(names) and ours in (numbered(len(names)), (key("false"), key("true")))
    return by_name or (as_they_are if are_indices else {})
