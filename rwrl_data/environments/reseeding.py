"""Giving an environment that exists another seed."""

from typing import Any

import numpy as np


def reseeded(environment: Any, seed: int) -> bool:
    """Whether there is a way: a method `reseed`, or the generator of a dm_control task."""
    if hasattr(environment, "reseed"):
        environment.reseed(seed)
        return True
    random = getattr(getattr(environment, "task", None), "random", None)
    if isinstance(random, np.random.RandomState):
        random.seed(seed)
    return isinstance(random, np.random.RandomState)
