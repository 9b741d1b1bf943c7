"""Which way each of a run's metrics improves, and whether the metrics meet its requirements."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from sparkdl_sync.config import metric_names
from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats.migrations.directions import higher_was_better


@dataclass(frozen=True)
class Goals:
    """A run's `best` and `require`. A direction that neither the settings nor the name settle is refused."""

    config: RunConfig
    keeps_former_defaults: bool = False
    own_metrics: Collection[str] = ()  # the names of a user's functions and logged values, with no prefix

    def check(self) -> None:
        """Refuse now what would be refused after training."""
        if (name := self.config.best_metric) and self.higher_is_better(name) is None:
            raise _unknown_direction(name, f'best="min:{name}"', f'best="max:{name}"')
        self.unmet({})

    def higher_is_better(self, name: str) -> bool | None:
        """Give a metric's direction, or None if it is not known."""
        end, _, metric = str(self.config.best).partition(":")
        if metric == name:
            return end == "max"
        if self.keeps_former_defaults:
            return higher_was_better(name)
        return metric_names.higher_is_better(name, is_own=metric_names.short_name(name) in self.own_metrics)

    def unmet(self, metrics: Mapping[str, float]) -> list[str]:
        """Describe each requirement that the metrics miss."""
        missed = []
        for name, (limit, side) in self.config.require.bounds().items():
            is_least = side == ">" if side else self.higher_is_better(name)
            if is_least is None:
                raise _unknown_direction(name, *(f'require={{"{name}": "{sign}={limit:g}"}}' for sign in "<>"))
            value = metrics.get(name, math.nan)
            if not (value >= limit if is_least else value <= limit):
                missed.append(f"{name} is {value:.4g}, and require.{name}{side}={limit:g}")
        return missed


def _unknown_direction(name: str, if_lower: str, if_higher: str) -> UsageError:
    return UsageError(
        f"It is not known which way {name} improves. Write {if_lower} if lower is better, or {if_higher} if higher is."
    )
