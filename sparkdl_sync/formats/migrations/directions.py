"""Which way a metric improves in a run that 0.1.0 began. That release went by the words in the metric's name."""

from __future__ import annotations

_WORDS_FOR_LOSSES = {"loss", "logloss", "nll", "perplexity"}
_WORDS_FOR_ERRORS = {"error", "err", "distance", "mae", "mape", "mse", "rmse", "rmsle"}


def higher_was_better(name: str) -> bool:
    return not (_WORDS_FOR_LOSSES | _WORDS_FOR_ERRORS) & set(name.lower().split("_"))
