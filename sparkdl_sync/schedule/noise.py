"""The gradient noise scale, and a batch size that follows it (McCandlish et al., arXiv 1812.06162).

At that batch size a gradient is half noise. Below it, twice the batch nearly halves the steps needed; far above it,
a larger batch saves none.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

# The estimate follows about the last 50 measurements.
_KEPT = 0.98
DECIDE_EVERY = 25


@dataclass
class NoiseScale:
    """A running estimate of the noise scale.

    The signal and the noise are smoothed apart, because a ratio of noisy numbers is biased.
    """

    signal: float = 0.0
    noise: float = 0.0
    count: int = 0

    def add(self, micro: int, micro_square: float, batch: int, batch_square: float) -> None:
        """Take in the squared norms of the mean gradient over one micro-batch, on average, and over the whole step."""
        signal = (batch * batch_square - micro * micro_square) / (batch - micro)
        noise = (micro_square - batch_square) / (1 / micro - 1 / batch)
        if math.isfinite(signal + noise):
            self.signal = self.signal * _KEPT + signal
            self.noise = self.noise * _KEPT + noise
            self.count += 1

    @property
    def value(self) -> float | None:
        """The estimate, or None until there is enough to tell a signal from the noise."""
        return self.noise / self.signal if self.count >= 5 and self.signal > 0 else None


def next_batch(batch: int, noise: NoiseScale, largest: int, samples: int) -> int:
    """Double the batch if that stays within the noise scale and leaves an epoch 25 steps.

    Growing only by doubling makes it rare for rounding to change the decision.
    """
    is_useful = noise.count >= DECIDE_EVERY and (noise.value is None or noise.value >= 2 * batch)
    return 2 * batch if is_useful and 2 * batch <= min(largest, samples / DECIDE_EVERY) else batch
