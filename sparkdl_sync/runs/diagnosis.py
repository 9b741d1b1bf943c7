"""Notices from a run's events that it trains badly, although its loss is finite."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.runs.events import StoredEvent

# A batch is too large at so many times the noise scale. docs/report.md has the runs that these rest on.
_LIMITS = {"sgd": 30, "adamw": 30, "lars": 120, "lamb": 120, "muon": 300}
# A loss that is this near the entropy of the labels has learned nothing from the inputs.
_NEARLY = 0.95
_FIRST_STEPS = 25


class Chance(NamedTuple):
    """What a classifier scores on the validation split if it ignores its input."""

    top1: float
    margin: float  # by which luck may raise that
    loss: float | None  # None where the loss is not the cross-entropy

    @classmethod
    def of(cls, class_rows: Sequence[int], *, has_usual_loss: bool) -> Chance | None:
        """Work it out from the rows of each class. With fewer than two classes, there is nothing to tell apart."""
        total = sum(class_rows)
        shares = [rows / total for rows in class_rows if rows]
        if len(shares) < 2:
            return None
        top1 = max(shares)
        entropy = -sum(share * math.log(share) for share in shares)
        return cls(top1, 3 * math.sqrt(top1 * (1 - top1) / total), entropy if has_usual_loss else None)


class Diagnosis:
    """`warnings` holds what is wrong as of the last validation, by its kind."""

    def __init__(self, config: RunConfig, chance: Chance | None) -> None:
        self._config = config
        self._chance = chance
        self._step = 0
        self._epoch = 0
        self._noise: float | None = None
        self._least_noise = math.inf
        self._has_learned = False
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
            self._judge(event["metrics"])

    @property
    def _is_past_the_start(self) -> bool:
        """Early in a run, even a good one may be at chance, and its noise scale is still low."""
        epochs = self._config.epochs
        return self._epoch == epochs or (2 * self._epoch >= epochs and self._step >= _FIRST_STEPS)

    @property
    def _is_scaled_up(self) -> bool:
        """Whether the batch is larger than the one that the recipe's rate was chosen for."""
        return self._config.batch_size > self._config.lr.base_batch

    def _judge(self, metrics: Mapping[str, float]) -> None:
        self.warnings = {}
        chance = self._chance
        if chance and "val_top1" in metrics:
            self._has_learned |= metrics["val_top1"] > max((1 + chance.top1) / 2, chance.top1 + chance.margin)
            if self._is_at_chance(metrics, chance):
                self.warnings["chance"] = (
                    f"Accuracy is at chance: val_top1 is {metrics['val_top1']:.1%}, and always naming the commonest "
                    f"class gives {chance.top1:.1%}. {self._cause_of_chance()}"
                )
                return
        noise = self._noise
        if noise and self._config.batch_size > self._limit * noise and self._is_scaled_up and self._is_past_the_start:
            self.warnings["batch"] = f"The batch is too large for this recipe. {self._smaller_batch(noise)}"

    def _is_at_chance(self, metrics: Mapping[str, float], chance: Chance) -> bool:
        if metrics["val_top1"] > chance.top1 + chance.margin:
            return False
        # With one large class, a useful model may be no more accurate than a guess. Only its loss tells them apart.
        if chance.loss is None:
            return self._has_learned
        return metrics["val_loss"] >= _NEARLY * chance.loss and (self._has_learned or self._is_past_the_start)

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
