"""The table and the page of a search."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from sparkdl_sync.report.charts import Line, colour, counting, lay_out, spanning
from sparkdl_sync.report.rendering import render
from sparkdl_sync.runs.trials import Outcome, Proposal

_GREY = "#999999"


def rows(proposals: Sequence[Proposal], outcomes: Sequence[Outcome]) -> list[dict[str, Any]]:
    """Give a row for each trial that was proposed. It holds nothing that depends on the cluster."""
    return [
        {
            "trial": number,
            **proposal.values,
            "state": outcome.state,
            "epochs_done": len(outcome.curve),
            **outcome.metrics,
        }
        for number, (proposal, outcome) in enumerate(zip(proposals, outcomes, strict=False))
    ]


def cells(table: Sequence[dict[str, Any]], searched: Sequence[str], metric: str) -> list[list[str]]:
    """Give the header and the text of each row."""
    names = ["trial", *searched, "state", "epochs_done", metric]
    values = ([row.get(name, "") for name in names] for row in table)
    return [names, *([f"{value:.4g}" if isinstance(value, float) else str(value) for value in row] for row in values)]


def page(title: str, table: Sequence[list[str]], outcomes: Sequence[Outcome], metric: str, best: int | None) -> str:
    """Draw each trial's result, and its curve."""
    results = [
        (number, each.value(metric)) for number, each in enumerate(outcomes) if math.isfinite(each.value(metric))
    ]
    lines = [
        Line(
            state,
            [point for point in results if outcomes[point[0]].state == state],
            colour(place),
            dotted=True,
            joined=False,
        )
        for place, state in enumerate(("succeeded", "pruned", "unmet"))
    ]
    curves = [Line("", [(part, metrics[metric]) for part, metrics in outcome.curve], _GREY) for outcome in outcomes]
    if best is not None:
        curves.append(curves.pop(best)._replace(label=f"trial {best}", colour=colour(0)))
    charts = [
        lay_out(f"{metric} of each trial", lines, counting("trial", len(outcomes)), from_zero=False),
        lay_out(f"{metric} during the trials", curves, spanning("part of the epochs", 0, 1), from_zero=False),
    ]
    note = "No trial has a model." if best is None else f"Trial {best} is the best. A pruned trial was stopped early."
    return render(
        "sweep.html", title=title, header=table[0], rows=table[1:], note=note, charts=list(filter(None, charts))
    )
