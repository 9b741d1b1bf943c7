"""Variables that our processes are given, and a way to change this one's for a while."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping, MutableMapping

# By default OpenMP's threads spin while they wait. Two programs on the same cores then slow each other thirtyfold.
SLEEPING_THREADS = {"OMP_WAIT_POLICY": "PASSIVE"}


@contextlib.contextmanager
def variables_set(variables: Mapping[str, str], environment: MutableMapping[str, str] = os.environ) -> Iterator[None]:
    """Set some variables within the block, and then put back what was there."""
    earlier = {name: environment[name] for name in variables if name in environment}
    environment.update(variables)
    try:
        yield
    finally:
        for name in variables:
            environment.pop(name, None)
        environment.update(earlier)
