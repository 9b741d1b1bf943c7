"""What the recipe `tabular` was in 0.1.0, whose runs and models do not say."""

from __future__ import annotations

from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.config.schema import RunConfig, Tabular, flatten

FORMER_MODEL = Tabular(width=256, depth=2, dropout=0.1, members=8, embedding=16, bins=48)
_CHANGED = ("batch_size", "lanes", "ema", "lr.", "optimizer.", "tabular.")


def former_defaults(config: RunConfig, begun: RunConfig) -> dict[str, object]:
    """Give a run's own values of the settings that have other defaults now, and that the command leaves at those."""
    given, usual, own = (flatten(each.model_dump()) for each in (config, resolve("tabular", {}), begun))
    kept = {name: value for name, value in own.items() if name.startswith(_CHANGED) and given[name] == usual[name]}
    has_usual_length = config.min_steps and config.epochs == usual["epochs"]
    return kept | ({"epochs": begun.epochs, "min_steps": None} if has_usual_length else {})
