"""The names of metrics, and which way each improves."""

from __future__ import annotations

# These are computed on request, over the whole split.
OF_THE_POSITIVE_CLASS = ("f1", "precision", "recall")
OF_RANKING = ("auc", "average_precision")
# With two classes, each of these is about the positive one.
OF_ONE_OF_TWO = (*OF_THE_POSITIVE_CLASS, "average_precision")
OF_COUNTS = (*OF_THE_POSITIVE_CLASS, "min_recall")
OF_CLASSES = (*OF_RANKING, *OF_COUNTS)
# A regression always has these.
OF_NUMBERS = ("mae", "mse", "rmse")
BUILT_IN = (*OF_CLASSES, *OF_NUMBERS, "miou")
KNOWN = ("train_loss", *(f"val_{name}" for name in ("loss", "count", "top1", "top5", *BUILT_IN)))

# Each of these whole names means one thing, whoever computes it.
_RISING = {*OF_CLASSES, "miou", "iou", "dice", "acc", "accuracy", "auroc", "roc_auc", "f1_score", "r2"}
_FALLING = {
    *OF_NUMBERS,
    "loss",
    "logloss",
    "log_loss",
    "nll",
    "perplexity",
    "error",
    "err",
    "distance",
    "mape",
    "rmsle",
}
# Ours rise, but a user's top1 is as often an error rate.
_RISING_IF_BUILT_IN = {"top1", "top5", "count"}


def full_name(name: str) -> str:
    """Give a metric's name as a run reports it, where `auc` is `val_auc`."""
    return name if name.startswith(("val_", "train_")) else f"val_{name}"


def short_name(name: str) -> str:
    """Undo `full_name`."""
    return name.partition("_")[2]


def higher_is_better(name: str, *, is_own: bool = False) -> bool | None:
    """Tell whether the metric with a full name should rise, or give None if that is not known."""
    short = short_name(name).lower()
    if short in _RISING or (short in _RISING_IF_BUILT_IN and not is_own):
        return True
    return False if short in _FALLING else None
