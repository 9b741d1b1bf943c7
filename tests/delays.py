"""Slows workers down from within a model. Workers import this module, so each counts its own passes."""

import itertools
import os
import random
import signal
import time
from pathlib import Path

from torch import nn

_passes = itertools.count(1)


class Delayed(nn.Module):
    """Its settings are in the environment, so that runs with any of them have the same model."""

    def forward(self, x):
        if self.training and "RANK" in os.environ:
            _delay(int(os.environ["RANK"]), next(_passes))
        return x


def _delay(rank, number):
    if rank == int(os.environ.get("SLOW_RANK", -1)):
        time.sleep(0.02)
    if seed := os.environ.get("DELAY_SEED"):
        time.sleep(random.Random(f"{seed} {rank} {number // 15}").choice([0, 0, 0.01, 0.03]))
    marker = os.environ.get("KILL_ONCE")
    if marker and rank == 1 and number == 40 and not Path(marker).exists():
        Path(marker).touch()
        os.kill(os.getpid(), signal.SIGKILL)
