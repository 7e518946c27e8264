"""The checked arguments from which an environment can be made again."""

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


def seed_number(seed: int | np.random.RandomState) -> int:
    """A number that stands for a seed. A generator is left as it is."""
    return int(
        copy.deepcopy(seed).randint(2**31) if isinstance(seed, np.random.RandomState) else seed
    )
