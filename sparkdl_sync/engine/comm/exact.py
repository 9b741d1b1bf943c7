"""Sums that do not depend on the order of their terms.

Each term is rounded to a whole number of 2**-40, and float64 adds whole numbers below 2**53 with no
error. So sums below 8,192 are exact; larger ones are ordinary float64 sums.
"""

from __future__ import annotations

from torch import Tensor

UNITS = 2.0**40


def to_units_(tensor: Tensor, units: float = UNITS) -> Tensor:
    """Turn a tensor into whole numbers of units, in place."""
    return tensor.mul_(units).round_()


def from_units_(tensor: Tensor, units: float = UNITS) -> Tensor:
    """Turn numbers of units back into values, in place."""
    return tensor.div_(units)
