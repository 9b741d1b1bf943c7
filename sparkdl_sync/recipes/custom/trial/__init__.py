"""Tries a user's parts on the driver, so that a mistake costs no launch and a surprise is named before training."""

from sparkdl_sync.recipes.custom.trial.model import made, own_copy, takes_sizes
from sparkdl_sync.recipes.custom.trial.optimizer import own_rate
from sparkdl_sync.recipes.custom.trial.parts import checked_words, tried

__all__ = ["checked_words", "made", "own_copy", "own_rate", "takes_sizes", "tried"]
