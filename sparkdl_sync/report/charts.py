"""Lays line charts out. The templates draw them as SVG, with no script."""

from __future__ import annotations

import math
import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sparkdl_sync.report.summary import Series
from sparkdl_sync.storage.replacing import Output, head

# Told apart by people with any common colour blindness.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_WIDTH = 480
_HEIGHT = 250
_LEFT = 56
_RIGHT = 18
_TOP = 12
_BOTTOM = 38
# A plot from before there were receipts begins like this.
_PICTURE_START = re.compile(rb'<svg xmlns="[^"]+" viewBox="0 -22 \d+ \d+" role="img" font-size="11" ')
PICTURE = Output("a plot", kind="plot", looks_like=lambda file: bool(_PICTURE_START.match(head(file, 200))))


class Line(NamedTuple):
    """One series of a chart, and how it is drawn."""

    label: str
    points: Series
    colour: str
    dashed: bool = False
    dotted: bool = False  # a dot on every point, and not only the last
    joined: bool = True  # or else only the dots are drawn
    ranges: Sequence[tuple[float, float, float]] = ()  # vertical strokes: x, the lowest y and the highest


def ticks(low: float, high: float) -> list[float]:
    """Choose round numbers that reach from `low` to `high`."""
    span = high - low if high - low > abs(high) * 1e-9 else abs(high) or 1
    unit = 10.0 ** math.floor(math.log10(span / 4))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if span / (unit * factor) <= 5)
    first = math.floor(low / step)
    return [number * step for number in range(first, max(math.ceil(high / step), first + 1) + 1)]


class Axis(NamedTuple):
    """A horizontal axis, with a label for each marked value."""

    name: str
    low: float
    high: float
    marks: dict[float, str]
    best: float | None = None


def counting(name: str, end: float) -> Axis:
    """Make an axis of whole numbers from 0 to `end`."""
    return Axis(name, 0, end, {at: f"{at:,.0f}" for at in ticks(0, end) if at <= end and float(at).is_integer()})


def spanning(name: str, low: float, high: float, *, percent: bool = False) -> Axis:
    """Make an axis of round numbers that reach from `low` to `high`."""
    marks = ticks(low, high)
    return Axis(name, marks[0], marks[-1], {at: _label(at, percent=percent) for at in marks})


def colour(number: int) -> str:
    """Give the colour of the line with this number."""
    return COLOURS[number % len(COLOURS)]


@dataclass(frozen=True)
class Chart:
    """A chart that is ready to draw. All its positions are in pixels."""

    title: str
    lines: list[Line]
    levels: list[tuple[float, str]]  # the y and the label of each grid line
    marks: list[tuple[float, str]]  # the x and the label of each mark on the horizontal axis
    axis_name: str
    best: float | None = None  # the x of the step that validated best
    width: int = _WIDTH
    height: int = _HEIGHT
    left: int = _LEFT
    right: int = _WIDTH - _RIGHT


def lay_out(
    title: str, lines: Sequence[Line], axis: Axis, *, percent: bool = False, log: bool = False, from_zero: bool = True
) -> Chart | None:
    """Scale lines to a chart. Give None if none has a point that can be drawn."""
    lines = _drawable(lines, log=log)
    if not lines:
        return None
    values = [value for line in lines for _, *heights in (*line.points, *line.ranges) for value in heights]
    if log:
        levels = _log_levels(min(values), max(values))
    else:
        levels = ticks(min(values) if percent or not from_zero else min(0, *values), max(values))

    def x(at: float) -> float:
        return round(_LEFT + (_WIDTH - _LEFT - _RIGHT) * (at - axis.low) / (axis.high - axis.low), 1)

    def y(value: float) -> float:
        return round(_HEIGHT - _BOTTOM - (_HEIGHT - _BOTTOM - _TOP) * (value - levels[0]) / (levels[-1] - levels[0]), 1)

    def scaled(line: Line) -> Line:
        points = [(x(at), y(value)) for at, value in line.points]
        return line._replace(points=points, ranges=[(x(at), y(low), y(high)) for at, low, high in line.ranges])

    labels = [(y(level), _label(10**level if log else level, percent=percent)) for level in levels]
    marks = [(x(at), label) for at, label in axis.marks.items()]
    return Chart(title, list(map(scaled, lines)), labels, marks, axis.name, None if axis.best is None else x(axis.best))


def _drawable(lines: Sequence[Line], *, log: bool) -> list[Line]:
    if log:
        lines = [
            line._replace(
                points=[(at, math.log10(value)) for at, value in line.points if value > 0],
                ranges=[(at, math.log10(low), math.log10(high)) for at, low, high in line.ranges if low > 0],
            )
            for line in lines
        ]
    lines = [line._replace(points=[point for point in line.points if math.isfinite(point[1])]) for line in lines]
    return [line for line in lines if line.points]


def _log_levels(low: float, high: float) -> list[float]:
    """Choose the logarithms of round numbers that reach from `low` to `high`, which are logarithms too."""
    factors = (1, 2, 5) if high - low < 2 else (1,)
    stride = 1 + int(high - low) // 8
    powers = range(math.floor(low), int(high) + 2 + stride, stride)
    levels = [power + math.log10(factor) for power in powers for factor in factors]
    return levels[bisect_right(levels, low) - 1 : bisect_right(levels, high) + 1]


def _label(value: float, *, percent: bool) -> str:
    if percent:
        return f"{value * 100:.4g}%"
    return f"{value:,.0f}" if 1000 <= value < 1e6 else f"{value:.4g}"
