"""Keeps the weights that have validated best, and counts the validations since."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from sparkdl_sync.engine import nests
from sparkdl_sync.engine.frozen import ChangingWeights


@dataclass
class Best:
    """It is part of every checkpoint, so the result does not depend on which older ones still exist."""

    step: int = 0
    score: list[float] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)
    validations_since: int = 0

    def is_beaten_by(self, score: list[float]) -> bool:
        """Tell whether a score is a gain. One that is not a number never is."""
        return not math.isnan(score[0]) and score > self.score

    def offer(self, step: int, score: list[float], metrics: dict[str, float], model: ChangingWeights) -> None:
        """Take note of a validation, and copy the weights if it is the best so far."""
        if not self.is_beaten_by(score):
            self.validations_since += 1
            return
        self.step = step
        self.score = score
        self.metrics = metrics
        self.weights = {name: nests.snapshot(tensor) for name, tensor in model.state_dict().items()}
        self.validations_since = 0

    def state_dict(self) -> dict[str, Any]:
        """Give all the fields."""
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take the fields that `state_dict` gave."""
        vars(self).update(state)
