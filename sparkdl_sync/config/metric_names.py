"""The names of metrics, and which way each improves."""

from __future__ import annotations

# These are computed on request, over the whole split.
OF_CLASSES = ("auc", "f1", "precision", "recall")
# A regression always has these.
OF_NUMBERS = ("mae", "mse", "rmse")
BUILT_IN = (*OF_CLASSES, *OF_NUMBERS, "miou")
KNOWN = ("train_loss", *(f"val_{name}" for name in ("loss", "count", "top1", "top5", *BUILT_IN)))

_WORDS_FOR_ERRORS = {"loss", "logloss", "error", "err", "distance", "perplexity", "nll", "mape", "rmsle", *OF_NUMBERS}


def full_name(name: str) -> str:
    """Give a metric's name as a run reports it, where `auc` is `val_auc`."""
    return name if name.startswith(("val_", "train_")) else f"val_{name}"


def higher_is_better(name: str) -> bool:
    """Tell from a metric's name whether it should rise. One with a word such as `loss` or `error` should fall."""
    return not _WORDS_FOR_ERRORS & set(name.lower().split("_"))
