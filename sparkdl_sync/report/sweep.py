"""A sweep's table and plots. As in Goyal et al., a run's error is the median of its last five epochs."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.config.sweep import Case
from sparkdl_sync.errors import CollapsedError, DivergedError
from sparkdl_sync.report import page
from sparkdl_sync.report.charts import COLOURS, PICTURE, Axis, Chart, Line, colour, counting, lay_out
from sparkdl_sync.report.rendering import render
from sparkdl_sync.report.summary import Series
from sparkdl_sync.runs.events import read_events
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import Location
from sparkdl_sync.storage.replacing import Output, json_with

FORMAT_VERSION = 1
_LAST_EPOCHS = 5
_POINTS = 60
_NOTE = "An error is the median of a run's last five epochs: the mean and standard deviation over the seeds."
HEADER = ("case", "batch", "steps", "runs", "error, %", "at the end, %")
# What a sweep writes beside its runs.
OUTPUTS = {
    "sweep.json": Output("a sweep's table", kind="sweep", looks_like=json_with("cases")),
    "sweep.html": page.PAGE,
    "batch-size.svg": PICTURE,
    "batch-size-at-end.svg": PICTURE,
    "curves.svg": PICTURE,
}


@dataclass
class Row:
    """One case's results. `states` has an item for each run, and the other lists for each run that has finished."""

    case: Case
    states: list[str] = field(default_factory=list)
    errors: list[float] = field(default_factory=list)
    final_errors: list[float] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    curve: Series = field(default_factory=list)  # the first one's training loss, by epoch


def folder_of(out: Location, case: Case, config: RunConfig) -> RunFolder:
    """Give the folder of one run of a case."""
    return RunFolder(out / case.folder / f"seed-{config.seed}")


def breakdown(folder: RunFolder) -> str | None:
    """Tell whether a run has "diverged" or "collapsed". That is its result, and it would do the same again."""
    kind = folder.status()["error_kind"] if folder.is_started() else None
    return kind if kind in (DivergedError.kind, CollapsedError.kind) else None


def rows(cases: Sequence[Case], out: Location) -> list[Row]:
    """Read the results of every case from its runs."""
    found = [Row(case) for case in cases]
    for row in found:
        for folder in (folder_of(out, row.case, config) for config in row.case.configs):
            state = folder.status()["state"] if folder.is_started() else "waiting"
            row.states.append(breakdown(folder) or state)
            if state == "succeeded":
                _add(row, folder)
    return found


def _add(row: Row, folder: RunFolder) -> None:
    errors = []
    losses = dict[int, list[float]]()
    for event in read_events(folder.events_file):
        if event["kind"] == "validation":
            # F1 comes first where a row has several labels.
            leading = next(value for name, value in event["metrics"].items() if name in ("val_f1", "val_top1"))
            errors.append(1 - leading)
        elif event["kind"] == "step":
            losses.setdefault(event["epoch"], []).append(event["train_loss"])
    row.errors.append(statistics.median(errors[-_LAST_EPOCHS:]))
    row.final_errors.append(errors[-1])
    row.steps.append(folder.status()["step"])
    if not row.curve:
        for epoch, values in losses.items():
            parts = min(len(values), max(1, _POINTS // len(losses)))
            for part in range(parts):
                some = values[len(values) * part // parts : len(values) * (part + 1) // parts]
                row.curve.append((epoch - 1 + (part + 0.5) / parts, statistics.fmean(some)))


def cells(row: Row) -> list[str]:
    """Give a row's text under each column of HEADER."""
    config = row.case.configs[0]
    done = len(row.errors)
    others = [f"{row.states.count(state)} {state}" for state in dict.fromkeys(row.states) if state != "succeeded"]
    return [
        row.case.name,
        "auto" if config.growth.enabled else f"{config.batch_size:,}",
        f"{statistics.fmean(row.steps):,.0f}" if done else "",
        ", ".join([str(done), *others] if done else others),
        *(_spread(values) for values in (row.errors, row.final_errors)),
    ]


def _spread(values: Sequence[float]) -> str:
    mean = f"{100 * statistics.fmean(values):.2f}" if values else ""
    return f"{mean} \N{PLUS-MINUS SIGN} {100 * statistics.stdev(values):.2f}" if len(values) > 1 else mean


def facts(found: Sequence[Row]) -> dict[str, Any]:
    """Give the content of sweep.json."""

    def one(row: Row) -> dict[str, Any]:
        listed = {name: getattr(row, name) for name in ("states", "errors", "final_errors", "steps")}
        mean = statistics.fmean(row.errors) if row.errors else None
        deviation = statistics.stdev(row.errors) if len(row.errors) > 1 else None
        return {"name": row.case.name, "folder": row.case.folder, "error": mean, "deviation": deviation} | listed

    return {"format_version": FORMAT_VERSION, "cases": list(map(one, found))}


def files(found: Sequence[Row], title: str) -> dict[str, str]:
    """Render the page, and each plot that has something to show, by file name."""
    plots = {
        "batch-size.svg": _by_batch_size(found, "Error over the last five epochs", lambda row: row.errors),
        # Only this one is fair to a schedule whose rate is still falling in its last epochs.
        "batch-size-at-end.svg": _by_batch_size(found, "Error at the end", lambda row: row.final_errors),
        "curves.svg": _curves(found),
    }
    charts = {name: chart for name, chart in plots.items() if chart}
    texts = {name: render("picture.svg", chart=chart) for name, chart in charts.items()}
    table = list(map(cells, found))
    texts["sweep.html"] = render(
        "sweep.html", title=title, header=HEADER, rows=table, note=_NOTE, charts=charts.values()
    )
    return texts


def _by_batch_size(found: Sequence[Row], title: str, errors_of: Callable[[Row], list[float]]) -> Chart | None:
    """Plot the error against the batch size. Cases that differ in nothing but the batch size make one line."""
    groups: dict[str, list[Row]] = {}
    for row in found:
        if row.errors and not row.case.configs[0].growth.enabled:
            groups.setdefault(str(row.case.configs[0].result_settings() | {"batch_size": 0}), []).append(row)
    sizes = {row.case.configs[0].batch_size for group in groups.values() for row in group}
    if len(sizes) < 2:
        return None
    lines = []
    for number, group in enumerate(groups.values()):
        errors = sorted((math.log2(row.case.configs[0].batch_size), errors_of(row)) for row in group)
        means = [(at, statistics.fmean(values)) for at, values in errors]
        ranges = [(at, min(values), max(values)) for at, values in errors]
        lines.append(Line(_shared_words(group), means, colour(number), dotted=True, ranges=ranges))
    marks = {math.log2(size): f"{size:,}" for size in sizes}
    across = Axis("batch size", min(marks) - 0.3, max(marks) + 0.3, marks)
    # A case that has broken down would otherwise press the others flat.
    heights = [value for line in lines for _, value in line.points]
    log = 0 < 4 * min(heights) < max(heights)
    return lay_out(f"{title}: the seeds' mean and range", lines, across, percent=True, log=log)


def _shared_words(group: Sequence[Row]) -> str:
    names = [row.case.name.split() for row in group]
    return " ".join(word for word in names[-1] if all(word in name for name in names[-2:])) or "by batch size"


def _curves(found: Sequence[Row]) -> Chart | None:
    drawn = [row for row in found if row.curve][: 2 * len(COLOURS)]
    lines = [
        Line(row.case.name, row.curve, colour(number), dashed=number >= len(COLOURS))
        for number, row in enumerate(drawn)
    ]
    epochs = math.ceil(max((row.curve[-1][0] for row in drawn), default=1))
    return lay_out("Training loss of the first seed", lines, counting("epoch", epochs), log=True)
