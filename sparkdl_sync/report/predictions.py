"""Shows, from a run's review.json, how its predictions compare with the labels."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from sparkdl_sync.report.charts import Chart, Line, colour, lay_out, spanning

_GREY = "#888"


def by_class(review: Mapping[str, Any], most: int) -> list[list[str]]:
    """Tabulate each class's rows, precision, recall and F1. Of more than `most` classes, the worst are given."""
    counted = [(name, *counts) for name, counts in zip(review["classes"], review.get("by_class", ()), strict=False)]
    if len(counted) > most:
        occurring = [each for each in counted if each[1]]
        counted = sorted(occurring, key=lambda each: each[3] / (each[1] + each[2]))[:most]
    return [
        [
            name,
            f"{labelled:,.0f}",
            _share(right, predicted),
            _share(right, labelled),
            _share(2 * right, labelled + predicted),
        ]
        for name, labelled, predicted, right in counted
    ]


def _share(part: float, whole: float) -> str:
    return f"{part / whole:.1%}" if whole else ""


def chart(review: Mapping[str, Any]) -> Chart | None:
    """Draw the ROC curve of two classes, or a regression's predictions against the true values."""
    if curve := review.get("roc"):
        lines = [Line("the model", curve, colour(0)), Line("chance", [(0, 0), (1, 1)], _GREY, dashed=True)]
        title = f"ROC curve: true positive rate of {review['classes'][review.get('positive', 1)][:24]}"
        return lay_out(title, lines, spanning("false positive rate", 0, 1, percent=True), percent=True)
    pairs = [(true, predicted) for true, predicted in review.get("pairs", ()) if math.isfinite(true + predicted)]
    if not pairs:
        return None
    low = min(true for true, _ in pairs)
    high = max(true for true, _ in pairs)
    lines = [
        Line(f"{len(pairs)} rows", pairs, colour(0), dotted=True, joined=False),
        Line("no error", [(low, low), (high, high)], _GREY, dashed=True),
    ]
    return lay_out("Predicted against true values", lines, spanning("true value", low, high), from_zero=False)
