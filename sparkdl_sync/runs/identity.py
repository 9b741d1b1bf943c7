"""Records what defines a run's result, and decides whether a command may continue the run."""

from __future__ import annotations

from typing import TYPE_CHECKING

import yaml
from pydantic import ValidationError

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.console import one_line
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats.migrations import identities, runs
from sparkdl_sync.runs import definition
from sparkdl_sync.runs.definition import Definition
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.schedule import rates
from sparkdl_sync.storage import Location

if TYPE_CHECKING:
    from sparkdl_sync.dataset.manifest import Manifest

_MOST_CHANGES_SHOWN = 12


def record(folder: RunFolder, config: RunConfig, dataset: Location, fingerprint: str) -> None:
    """Write down a run's settings and data."""
    identity = {"format_version": runs.VERSION, "dataset": str(dataset), "fingerprint": fingerprint}
    (folder.root / "run.json").write_json(identity | {"ignores": ignored(folder)})
    text = yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False)
    (folder.root / "config.yaml").write(text.encode())


def record_definition(folder: RunFolder, given: Definition, *, is_resumed: bool) -> None:
    """Write down what a run computes. A resumed run keeps what it began with, and adds what its record lacks."""
    kept = _recorded_definition(folder).joined(given) if is_resumed and _definition_file(folder).exists() else given
    _definition_file(folder).write_json({"format_version": identities.VERSION} | kept.for_storage().model_dump())


def require_same_result(
    folder: RunFolder, config: RunConfig, manifest: Manifest, given: Definition, epochs_done: float
) -> None:
    """Refuse to continue unless the work so far is what this command would have done."""
    old = folder.config()
    before = old.result_settings()
    after = config.result_settings()
    changes = [f"{k}: {before[k]} -> {after[k]}" for k in after if before[k] != after[k] and k != "epochs"]
    if not rates.same_so_far(old, config, epochs_done) and old.epochs != config.epochs:
        moved = "lr.decay_fractions" if old.lr.decay == "steps" else f"the {old.lr.decay} decay"
        changes.append(f"epochs: {old.epochs} -> {config.epochs}, which moves {moved}")
    identity = runs.read(folder.root)
    if not runs.was_trained_on(identity, manifest):
        changes.append(f"the dataset: its rows differ from those that {identity['dataset']} had")
    changed_parts = definition.changes(_recorded_definition(folder), given)
    if changes:
        raise UsageError(
            f"{folder.root} holds a run with other settings or data:{_listed(changes + changed_parts)}\n"
            "Repeat the first command to resume it, or give a new run folder."
        )
    if changed_parts:
        raise UsageError(
            f"{folder.root} holds a run with other code, arguments or starting weights:{_listed(changed_parts)}\n"
            "To start anew, give a new run folder. "
            f"If this cannot affect the result, delete {_definition_file(folder)} and repeat the command."
        )


def has_begun(folder: RunFolder) -> bool:
    """Tell whether a run holds any work that a command would continue."""
    if not folder.is_started():
        return False
    has_checkpoints = folder.checkpoints.folder.is_dir() and folder.checkpoints.steps()
    return bool(has_checkpoints or folder.status().get("state") == "succeeded")


def ignored(folder: RunFolder) -> list[str]:
    """Name what a run does not heed: "newer defaults", its model's "training_step", or the parts given in "eval"."""
    return runs.ignored(folder.root) if has_begun(folder) else []


def keeps_former_defaults(folder: RunFolder) -> bool:
    """Tell whether a run began under an earlier release, whose defaults it goes on with."""
    return "newer defaults" in ignored(folder)


def notices(folder: RunFolder, given: Definition) -> list[str]:
    """Say how a command that may continue a run still differs from the one that began it."""
    return list(definition.notices(_recorded_definition(folder), given))


def _definition_file(folder: RunFolder) -> Location:
    return folder.root / "identity.json"


def _recorded_definition(folder: RunFolder) -> Definition:
    """Its user may have deleted it. An empty definition differs from no other."""
    file = _definition_file(folder)
    if not file.exists():
        return Definition()
    try:
        return Definition.model_validate(identities.read(file))
    except ValidationError:
        raise UsageError(f"{file} is damaged. Delete it to carry on without the check of your code.") from None


def _listed(changes: list[str]) -> str:
    shown = changes[:_MOST_CHANGES_SHOWN]
    if len(changes) > len(shown):
        shown.append(f"and {len(changes) - len(shown):,} more")
    return "".join(f"\n  {one_line(change)}" for change in shown)
