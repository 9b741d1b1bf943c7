"""run.json and config.yaml. The first release knew a user's parts by a hash in the model's name, `custom-HASH`."""

from __future__ import annotations

import copy
import hashlib
import re
from typing import TYPE_CHECKING, Any

from sparkdl_sync.config import yaml_text
from sparkdl_sync.config.schema import CUSTOM, RunConfig, flatten
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats.migrations import tabular
from sparkdl_sync.formats.migrations.versions import Content, read_versioned
from sparkdl_sync.storage import Location

if TYPE_CHECKING:
    from sparkdl_sync.dataset.manifest import Manifest
    from sparkdl_sync.tasks.spec import OwnParts

VERSION = 1


def read(run: Location) -> Content:
    """Read run.json."""
    return read_versioned(run / "run.json", VERSION)


def settings(run: Location) -> Content:
    """Read config.yaml, with dotted names."""
    stored = _stored_settings(run)
    if stored.get("domain") == "table":
        stored = flatten({"tabular": tabular.FORMER_MODEL.model_dump()}) | stored
    return stored | {"model": CUSTOM} if _hash_in(stored) else stored


def was_trained_on(record: Content, manifest: Manifest) -> bool:
    """Tell whether run.json is about a dataset's rows. The first release had another fingerprint for plain Parquet."""
    return record["fingerprint"] in (manifest.fingerprint, manifest.former_fingerprint)


def ignored(run: Location) -> list[str]:
    """Give the `ignores` of run.json. A run without that key was begun by 0.1.0, and keeps that release's defaults."""
    if "ignores" in (record := read(run)):
        return list(record["ignores"])
    return ["newer defaults", *_not_in_identity(run)]


def former_defaults(config: RunConfig, begun: RunConfig) -> dict[str, object]:
    """Give the settings that a run of 0.1.0 had without being asked: it augmented and mirrored most images."""
    unasked = {"augment", "flip", "shift"} - config.image.model_fields_set
    of_tables = tabular.former_defaults(config, begun) if config.domain == "table" else {}
    return {f"image.{name}": getattr(begun.image, name) for name in unasked} | of_tables


def require_same_hash(run: Location, parts: OwnParts) -> None:
    """Refuse other parts for a run that is known by a hash. Once it trains on, identity.json takes over."""
    if not (stored := _hash_in(_stored_settings(run))):
        return
    optimizer = parts.optimizer and parts.optimizer(copy.deepcopy(parts.model).parameters())
    frozen = [name for name, parameter in parts.model.named_parameters() if not parameter.requires_grad]
    loss = getattr(parts.loss, "__name__", type(parts.loss).__name__)
    text = re.sub(r" at 0x\w+", "", repr([parts.model, frozen, loss, optimizer, parts.transform]))
    if parts.step or hashlib.sha256(text.encode()).hexdigest()[:8] != stored:
        raise UsageError(
            f"{run} holds a run with another model, loss, step, optimizer or transform. "
            "Repeat the first command to resume it, or give a new run folder."
        )


def _not_in_identity(run: Location) -> list[str]:
    if settings(run).get("model") != CUSTOM:
        return []
    if not (run / "identity.json").exists():
        return ["training_step", "eval"] if _hash_in(_stored_settings(run)) else []
    values = (run / "identity.json").read_json().get("values", {})
    if not isinstance(values, dict):
        return []  # It is damaged, which its reader reports.
    without_step = ["training_step"] if values.get("step", "None") == "None" else []
    return without_step if "the parts in evaluation mode" in values else [*without_step, "eval"]


def _stored_settings(run: Location) -> Content:
    read(run)  # Its version is that of config.yaml too.
    file = run / "config.yaml"
    tree: Any = yaml_text.parse(file.read(), str(file))
    if not isinstance(tree, dict):
        raise UsageError(f"{file} is damaged: it holds no settings. Restore it from a copy.")
    return flatten(tree)


def _hash_in(stored: Content) -> str | None:
    match = re.fullmatch(rf"{CUSTOM}-([0-9a-f]{{8}})", str(stored.get("model")))
    return match[1] if match else None
