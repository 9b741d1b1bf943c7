"""Tells rows that are sorted by class from rows that are shuffled."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import TypeVar

L = TypeVar("L", bound=Hashable)
MOST_CLUMPING = 1.3


def clumping(groups: Sequence[Counter[L]]) -> float:
    """Measure how much likelier a row is to share its class with another of its row group than with any other.

    Shuffled rows give about 1, however unbalanced the classes are. Sorted ones give up to the number of classes.
    """
    overall: Counter[L] = Counter()
    for group in groups:
        overall.update(group)
    everything = overall.total()
    lifts = 0.0
    rows = 0
    for group in groups:
        if (size := group.total()) > 1:
            for label, count in group.items():
                if overall[label] > 1:
                    lifts += count * (count - 1) / (size - 1) * (everything - 1) / (overall[label] - 1)
                    rows += count
    return lifts / rows if rows else 1.0
