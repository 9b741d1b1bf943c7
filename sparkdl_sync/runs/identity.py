"""What defines a run's result, and whether a command may continue the run."""

from __future__ import annotations

import yaml

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.errors import UsageError
from sparkdl_sync.plan import schedule
from sparkdl_sync.runs.folder import FORMAT_VERSION, RunFolder
from sparkdl_sync.storage import Location
from sparkdl_sync.storage.versions import read_versioned


def record(folder: RunFolder, config: RunConfig, dataset: Location, fingerprint: str) -> None:
    identity = {"format_version": FORMAT_VERSION, "dataset": str(dataset), "fingerprint": fingerprint}
    (folder.root / "run.json").write_json(identity)
    text = yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False)
    (folder.root / "config.yaml").write(text.encode())


def require_same_result(folder: RunFolder, config: RunConfig, fingerprint: str, epochs_done: float) -> None:
    """Refuse to continue unless the work done so far is what `config` would have done on this data."""
    old = folder.config()
    before, after = old.result_settings(), config.result_settings()
    changes = [f"{k}: {before[k]} -> {after[k]}" for k in after if before[k] != after[k] and k != "epochs"]
    if not schedule.same_so_far(old, config, epochs_done) and old.epochs != config.epochs:
        moved = "lr.decay_fractions" if old.lr.decay == "steps" else f"the {old.lr.decay} decay"
        changes.append(f"epochs: {old.epochs} -> {config.epochs}, which moves {moved}")
    identity = read_versioned(folder.root / "run.json", FORMAT_VERSION)
    if identity["fingerprint"] != fingerprint:
        changes.append(f"the dataset: its rows differ from those that {identity['dataset']} had")
    if changes:
        listed = "".join(f"\n  {change}" for change in changes)
        raise UsageError(
            f"{folder.root} holds a run with other settings or data:{listed}\n"
            "Repeat the first command to resume it, or give a new run folder."
        )
