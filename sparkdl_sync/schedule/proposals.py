"""What a search tries next. A proposal is a function of the seed, and of the trials that it may know of.

Trial i knows the results up to trial i - WINDOW, and takes those after it to be running still, even if they have
ended. So neither the number of trials at a time nor a kill changes anything but the time.
"""

from __future__ import annotations

import math
import statistics
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sparkdl_sync.config.space import Range, Space
from sparkdl_sync.schedule.draws import stream_seed

WINDOW = 4
# After these parts of its epochs, a trial stops if it is behind the median of those that got so far.
_RUNGS = (0.125, 0.25, 0.5)
_RANDOM_RESULTS = 4
_MOST_DRAWS = 20


class Result(NamedTuple):
    """A trial's values, with their sign chosen so that lower is better."""

    value: float  # infinite for a trial that broke down
    curve: Sequence[tuple[float, float]]  # the part of its epochs that was done, and its value then


def next_values(
    space: Space, seed: int, earlier: Sequence[Mapping[str, Any]], results: Sequence[Result]
) -> dict[str, Any]:
    """Propose settings after the `earlier` trials. The first of those have `results`."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    kinds = optuna.distributions
    distributions: dict[str, Any] = {}
    for name, values in space.items():
        if isinstance(values, Range):
            kind: Any = kinds.IntDistribution if values.is_whole else kinds.FloatDistribution
            distributions[name] = kind(values.low, values.high, log=values.is_log)
        else:
            distributions[name] = kinds.CategoricalDistribution(range(len(values)))
    own_seed = stream_seed(seed, "trial", len(earlier)) % 2**32
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Earlier releases call these options experimental.
        sampler = optuna.samplers.TPESampler(
            seed=own_seed, n_startup_trials=_RANDOM_RESULTS, multivariate=True, constant_liar=True
        )
        study = optuna.create_study(sampler=sampler)
        for number, tried in enumerate(earlier):
            drawn = {
                name: tried[name] if isinstance(own, Range) else own.index(tried[name]) for name, own in space.items()
            }
            study.enqueue_trial(drawn)
            trial = study.ask(distributions)
            if number < len(results):
                study.tell(trial, results[number].value)
        # Among few choices the sampler may come back to one, and a trial that is repeated teaches nothing.
        for _ in range(_MOST_DRAWS):
            drawn = study.ask(distributions).params
            chosen = {name: drawn[name] if isinstance(own, Range) else own[drawn[name]] for name, own in space.items()}
            if chosen not in earlier:
                break
    return chosen


def hurdles(results: Sequence[Result]) -> list[tuple[float, float]]:
    """Give each rung that two trials have passed, with the median of their best values by then."""
    found = []
    for rung in _RUNGS:
        reached = [value for result in results if math.isfinite(value := _best_at(result, rung))]
        if len(reached) > 1:
            found.append((rung, statistics.median(reached)))
    return found


def _best_at(result: Result, rung: float) -> float:
    best = math.inf
    for part, value in result.curve:
        best = min(best, value)
        if part >= rung:
            return best
    return math.inf
