"""The settings and the seed from which an environment can be made again."""

import copy
import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

Seed = int | np.random.RandomState | None
LogOutput = str | os.PathLike[str] | None


@dataclasses.dataclass(frozen=True)
class Settings:
    """All that makes an environment what it is, apart from its seed and its log."""

    combined_challenge: str
    domain: str
    task: str
    environment_kwargs: Mapping[str, Any]
    time_limit: float | None
    backend: str
    isolate_episodes: bool
    specs: Mapping[str, Any]

    def arguments(self) -> dict[str, Any]:
        """Keyword arguments for `environment`."""
        own = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        specs = own.pop("specs")
        return {**own, **specs}


def settings_of(environment: Any) -> Settings | None:
    """The settings of one of our environments. None for any other, or for a user's wrapper."""
    is_ours = hasattr(type(environment), "factory")
    return environment.settings if is_ours else None


def try_reseed(environment: Any, seed: int) -> bool:
    """Reseeds by the method `reseed`, or a dm_control task's generator. False if it has neither."""
    if hasattr(environment, "reseed"):
        environment.reseed(seed)
        return True
    random = getattr(getattr(environment, "task", None), "random", None)
    if isinstance(random, np.random.RandomState):
        random.seed(seed)
    return isinstance(random, np.random.RandomState)


def seed_number(seed: int | np.random.RandomState) -> int:
    """The seed as an integer. A generator gives its next draw, without being advanced."""
    return int(
        copy.deepcopy(seed).randint(2**31) if isinstance(seed, np.random.RandomState) else seed
    )
