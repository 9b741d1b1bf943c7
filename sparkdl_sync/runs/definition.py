"""What defines a run's result besides its settings and data: a user's code, its arguments and the starting weights."""

from __future__ import annotations

import hashlib
import math
import statistics
import sys
from collections.abc import Iterator, Mapping
from typing import TypeVar

from pydantic import BaseModel, ConfigDict

from sparkdl_sync.console import some

T = TypeVar("T")
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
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


class Definition(BaseModel):
    """Each mapping goes by a name that the user will know. A value is None if using the model changes it."""

    model_config = ConfigDict(frozen=True)

    python: str = PYTHON
    code: dict[str, str] = {}
    values: dict[str, str | None] = {}
    weights: dict[str, TensorSummary] = {}

    def without_changing_values(self, later: Definition) -> Definition:
        """Blank the values that differ in a later description of the same objects, such as a counter of calls."""
        values = {name: value if later.values.get(name) == value else None for name, value in self.values.items()}
        return self.model_copy(update={"values": values})


def digest(text: str) -> str:
    """Give what is stored in place of a text, which may be a user's secret."""
    return f"#{hashlib.sha256(ascii(text).encode()).hexdigest()[:16]}"


def with_stored_names(entries: Mapping[str, T]) -> dict[str, T]:
    """Digest each name that has a subscript, since a dict's key is a user's text too."""
    return {digest(name) if "[" in name else name: value for name, value in entries.items()}


def changes(old: Definition, new: Definition) -> list[str]:
    """Name what differs. A name that only one side has is passed over, since the code or list that holds it differs."""
    named = [f"the code of {name}" for name in changed_code(old.python, old.code, new.code)]
    for name, before, after in _pairs(old.values, new.values):
        named.append(f"{name}: {before} -> {after}")
    replaced = [name for name in _with_other_weights(old, new) if not _is_redraw(old.weights[name], new.weights[name])]
    if replaced:
        named.append(f"the starting weights: {some(replaced)}")
    return named


def changed_code(python: str, old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """Name the functions whose code differs. What another version of Python compiled cannot be compared."""
    return [name for name, _, _ in _pairs(old, new)] if python == PYTHON else []


def notices(old: Definition, new: Definition) -> Iterator[str]:
    """Say what differs without making it another run."""
    if old.code and old.python != PYTHON:
        yield f"The run was started with Python {old.python}, so your code cannot be compared with the run's."
    if _with_other_weights(old, new):
        yield (
            "The model's starting weights differ from the run's, as a new random draw would. The run keeps its own. "
            "To train from these, give a new run folder."
        )


def _pairs(old: Mapping[str, str | None], new: Mapping[str, str | None]) -> Iterator[tuple[str, str, str]]:
    """Give what differs. `old` may have a digest in place of any name or value."""
    for name, after in new.items():
        before = old.get(name, old.get(digest(name)))
        if before is not None and after is not None and before not in (after, digest(after)):
            yield name, before, after


def _with_other_weights(old: Definition, new: Definition) -> list[str]:
    return [name for name, now in new.weights.items() if old.weights.get(name, now).digest != now.digest]


def _is_redraw(old: TensorSummary, new: TensorSummary) -> bool:
    """Tell whether two tensors may be independent draws from one distribution, as each `Net()` makes."""
    if old.size != new.size:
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
