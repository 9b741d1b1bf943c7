"""Notices from a run's events that it trains badly, although its loss is finite."""

from __future__ import annotations

import math
from typing import NamedTuple

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.runs.events import StoredEvent

# A batch is too large at so many times the noise scale. docs/report.md has the runs that these rest on.
_LIMITS = {"sgd": 30, "adamw": 30, "lars": 120, "lamb": 120, "muon": 300}
_FIRST_STEPS = 25


class Standing(NamedTuple):
    """How a model's validation compares with chance."""

    chance: str | None = None  # If it is no better, this says so.
    has_learned: bool = False  # whether it is, or has been, well above

    @property
    def has_collapsed(self) -> bool:
        return self.chance is not None and self.has_learned


class Diagnosis:
    """`warnings` holds what is wrong as of the last validation, by its kind.

    Unless the model `should_be_accurate`, as its loss has no other aim, only a fall to chance is a fault.
    """

    def __init__(self, config: RunConfig, *, should_be_accurate: bool) -> None:
        self._config = config
        self._should_be_accurate = should_be_accurate
        self._step = 0
        self._epoch = 0
        self._noise: float | None = None
        self._least_noise = math.inf
        self.warnings: dict[str, str] = {}

    def see(self, event: StoredEvent) -> None:
        """Take in the run's next event."""
        if event["kind"] == "step":
            self._step = event["step"]
            self._epoch = event["epoch"]
            if (noise := event.get("noise_scale", 0)) > 0:
                self._noise = noise
                self._least_noise = min(noise, self._least_noise)
        elif event["kind"] == "validation":
            self.judge(Standing(event.get("chance"), event.get("has_learned", False)))

    @property
    def _is_past_the_start(self) -> bool:
        """Early in a run, even a good one may be at chance, and its noise scale is still low."""
        epochs = self._config.epochs
        return self._epoch == epochs or (2 * self._epoch >= epochs and self._step >= _FIRST_STEPS)

    @property
    def _is_scaled_up(self) -> bool:
        """Whether the batch is larger than the one that the recipe's rate was chosen for."""
        return self._config.batch_size > self._config.lr.base_batch

    def judge(self, standing: Standing) -> None:
        """Bring the warnings up to date with a validation."""
        self.warnings = {}
        if standing.has_collapsed or (standing.chance and self._should_be_accurate and self._is_past_the_start):
            self.warnings["chance"] = f"{standing.chance} {self._cause_of_chance()}"
            return
        noise = self._noise
        if noise and self._config.batch_size > self._limit * noise and self._is_scaled_up and self._is_past_the_start:
            self.warnings["batch"] = f"The batch is too large for this recipe. {self._smaller_batch(noise)}"

    def _cause_of_chance(self) -> str:
        other_advice = "a lower lr.base or a longer warmup, and check that the labels can be told from the inputs."
        if self._noise is None:
            return f"Start a new run with {'a smaller batch_size, ' if self._is_scaled_up else ''}{other_advice}"
        # A model that has collapsed has next to no gradient, so its later estimates say nothing.
        noise = self._least_noise
        if self._is_scaled_up and self._config.batch_size > noise:
            return f"The batch is the likely cause. {self._smaller_batch(noise)}"
        return f"With a noise scale of {noise:,.0f}, the batch is not to blame. Start a new run with {other_advice}"

    @property
    def _limit(self) -> int:
        return _LIMITS[self._config.optimizer.name]

    def _smaller_batch(self, noise: float) -> str:
        config = self._config
        size = config.batch_size
        most = max(config.lr.base_batch, min(size / 2, self._limit * noise / 3))
        smaller = config.micro_batch * 2 ** max(0, math.floor(math.log2(most / config.micro_batch)))
        is_plain_sgd = config.optimizer.name == "sgd" and not config.clip_norm
        steadier = ", with clip_norm=0.25, or with Muon as in the recipe fast-images" if is_plain_sgd else ""
        return (
            f"batch_size={size} is {size / noise:,.0f} times the gradient noise scale. "
            f"Start a new run with batch_size={smaller}{steadier}."
        )
