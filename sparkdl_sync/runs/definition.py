"""What defines a run's result besides its settings and data: what a user's code computes, and the starting weights."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator

from pydantic import BaseModel, Field

from sparkdl_sync.console import some
from sparkdl_sync.formats.computation import Computation

SAMPLED_VALUES = 16
# Two draws from one distribution differ by this many standard errors less than once in ten million.
_STANDARD_ERRORS = 8
_LEAST_FOR_MOMENTS = 32


class TensorSummary(BaseModel):
    """Enough of a tensor to tell another random draw from other weights."""

    digest: str
    size: int
    mean: float
    std: float
    sample: list[float]
    may_be_drawn: bool = Field(default=True, exclude=True)


class Definition(Computation):
    weights: dict[str, TensorSummary] = Field(default_factory=dict)


def changes(old: Definition, new: Definition) -> list[str]:
    """Name what makes it another run."""
    replaced = [name for name in _with_other_weights(old, new) if not _is_redraw(old.weights[name], new.weights[name])]
    return [*old.changes(new), *([f"the starting weights: {some(replaced)}"] if replaced else [])]


def notices(old: Definition, new: Definition) -> Iterator[str]:
    """Say what may differ without making it another run."""
    if old.weights and new.results and not old.results:
        yield "The run has no record of what your code computed, so only the numbers that the code names are compared."
    if _with_other_weights(old, new):
        yield (
            "The model's starting weights differ from the run's, as a new random draw would. The run keeps its own. "
            "To train from these, give a new run folder."
        )


def _with_other_weights(old: Definition, new: Definition) -> list[str]:
    return [name for name, now in new.weights.items() if old.weights.get(name, now).digest != now.digest]


def _is_redraw(old: TensorSummary, new: TensorSummary) -> bool:
    """Tell whether two tensors may be independent draws from one distribution, as each `Net()` makes."""
    if old.size != new.size or not new.may_be_drawn:
        return False
    if old.size == 1:
        return True
    if old.std == 0 or new.std == 0:
        return False
    # Independent draws lie 1.4 deviations apart. Weights that were trained from one another lie much closer.
    distance = math.dist(old.sample, new.sample) / math.sqrt(len(old.sample))
    if old.size >= SAMPLED_VALUES and distance < 0.25 * statistics.pstdev(old.sample):
        return False
    if old.size < _LEAST_FOR_MOMENTS:
        return True
    tolerance = _STANDARD_ERRORS / math.sqrt(old.size)
    has_same_mean = abs(old.mean - new.mean) <= tolerance * math.hypot(old.std, new.std)
    return has_same_mean and abs(math.log(old.std / new.std)) <= tolerance
