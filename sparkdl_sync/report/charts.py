"""Line charts as inline SVG, with no script."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from sparkdl_sync.arithmetic import ceil_div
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
# How a file from `picture` begins.
_PICTURE_START = re.compile(rb'<svg xmlns="[^"]+" viewBox="0 -22 \d+ \d+" role="img" font-size="11" ')
PICTURE = Output("a plot", lambda file: bool(_PICTURE_START.match(head(file, 200))))


class Line(NamedTuple):
    label: str
    points: Series
    colour: str
    dashed: bool = False
    dotted: bool = False  # a dot on every point, and not only the last
    ranges: Sequence[tuple[float, float, float]] = ()  # upright strokes: where, from and to


def ticks(low: float, high: float) -> list[float]:
    """Round numbers that reach from `low` to `high`."""
    span = high - low if high - low > abs(high) * 1e-9 else abs(high) or 1
    unit = 10.0 ** math.floor(math.log10(span / 4))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if span / (unit * factor) <= 5)
    first = math.floor(low / step)
    return [number * step for number in range(first, max(math.ceil(high / step), first + 1) + 1)]


class Axis(NamedTuple):
    name: str
    low: float
    high: float
    marks: dict[float, str]


def counting(name: str, end: float) -> Axis:
    return Axis(name, 0, end, {at: f"{at:,.0f}" for at in ticks(0, end) if at <= end and float(at).is_integer()})


def chart(title: str, lines: Sequence[Line], steps: int, *, percent: bool = False, log: bool = False) -> str:
    """A figure for a page."""
    lines = _drawable(lines, log=log)
    if not lines:
        return ""
    keys = [
        f'<span style="color:{line.colour}">{"&#9476;" if line.dashed else "&#9473;"}</span> {escape(line.label)}'
        for line in lines
    ]
    drawn = _plot(lines, counting("step", steps), percent=percent, log=log)
    return (
        f'<figure style="margin:0;max-width:{_WIDTH + 60}px"><figcaption><b>{escape(title)}</b> &ensp;'
        f"<small>{' &ensp;'.join(keys) if len(keys) > 1 else ''}</small></figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}" font-size="11" '
        f'font-family="sans-serif" fill="currentColor">{drawn}</svg></figure>'
    )


def picture(title: str, lines: Sequence[Line], across: Axis, *, percent: bool = False, log: bool = False) -> str:
    """A whole SVG file, with its title and key inside."""
    lines = _drawable(lines, log=log)
    if not lines:
        return ""
    keys = [
        f'<text x="{_LEFT + n % 2 * 210}" y="{_HEIGHT + 14 + n // 2 * 15}"><tspan fill="{line.colour}">'
        f"{'&#9476;' if line.dashed else '&#9679;'}</tspan> {escape(line.label[:36])}</text>"
        for n, line in enumerate(lines)
    ]
    box = f"0 -22 {_WIDTH} {_HEIGHT + 30 + ceil_div(len(lines), 2) * 15}"
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="{box}" role="img" font-size="11" font-family="sans-serif" '
        f'fill="#222" style="background:#fff"><text x="8" y="-5" font-size="13" font-weight="bold">{escape(title)}'
        f"</text>{_plot(lines, across, percent=percent, log=log)}{''.join(keys)}</svg>\n"
    )


def _drawable(lines: Sequence[Line], *, log: bool) -> list[Line]:
    if log:
        lines = [
            line._replace(
                points=[(at, math.log10(value)) for at, value in line.points if value > 0],
                ranges=[(at, math.log10(low), math.log10(high)) for at, low, high in line.ranges if low > 0],
            )
            for line in lines
        ]
    lines = [line._replace(points=[p for p in line.points if math.isfinite(p[1])]) for line in lines]
    return [line for line in lines if line.points]


def _levels(values: Sequence[float], *, percent: bool, log: bool) -> list[float]:
    low = min(values)
    high = max(values)
    if not log:
        return ticks(low if percent else min(0, low), high)
    factors, every = ((1, 2, 5), 1) if high - low < 2 else ((1,), 1 + int(high - low) // 8)
    levels = [power + math.log10(f) for power in range(math.floor(low), int(high) + 2 + every, every) for f in factors]
    return levels[sum(level <= low for level in levels) - 1 : sum(level <= high for level in levels) + 1]


def _plot(lines: Sequence[Line], across: Axis, *, percent: bool, log: bool) -> str:
    values = [value for line in lines for _, *heights in (*line.points, *line.ranges) for value in heights]
    levels = _levels(values, percent=percent, log=log)

    def x(at: float) -> float:
        return round(_LEFT + (_WIDTH - _LEFT - _RIGHT) * (at - across.low) / (across.high - across.low), 1)

    def y(value: float) -> float:
        return round(_HEIGHT - _BOTTOM - (_HEIGHT - _BOTTOM - _TOP) * (value - levels[0]) / (levels[-1] - levels[0]), 1)

    parts = []
    for level in levels:
        value = 10**level if log else level
        label = f"{value * 100:.4g}%" if percent else f"{value:,.0f}" if 1000 <= value < 1e6 else f"{value:.4g}"
        parts.append(f'<path d="M{_LEFT} {y(level)}H{x(across.high)}" stroke="#888" stroke-opacity=".25"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(level) + 4}" text-anchor="end">{label}</text>')
    parts += [f'<text x="{x(at)}" y="{_HEIGHT - 21}" text-anchor="middle">{t}</text>' for at, t in across.marks.items()]
    middle = x((across.low + across.high) / 2)
    parts.append(f'<text x="{middle}" y="{_HEIGHT - 4}" text-anchor="middle">{across.name}</text>')
    for line in lines:
        points = " ".join(f"{x(s)},{y(v)}" for s, v in line.points)
        dash = ' stroke-dasharray="5 4"' * line.dashed
        parts.append(f'<polyline points="{points}" fill="none" stroke="{line.colour}" stroke-width="1.8"{dash}/>')
        parts += [f'<path d="M{x(at)} {y(low)}V{y(high)}" stroke="{line.colour}"/>' for at, low, high in line.ranges]
        for at, value in line.points if line.dotted else line.points[-1:]:
            parts.append(f'<circle cx="{x(at)}" cy="{y(value)}" r="3" fill="{line.colour}"/>')
    return "".join(parts)
