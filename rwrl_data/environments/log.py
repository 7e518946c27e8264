"""The log that the suite's evaluators read."""

import os
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rwrl_data.files.atomic import atomic_file
from rwrl_data.support.arrays import Array

_STATISTICS: dict[str, Any] = {"mean": np.mean, "std_dev": np.std, "min": np.min, "max": np.max}


class Row(NamedTuple):
    """A reset or a step. What is off is None."""

    reward: float
    constraints: Array | None
    safety_variables: Mapping[str, Any] | None
    objectives: Array | None


class Log:
    """Totals of the finished episodes."""

    def __init__(self, output: str | os.PathLike[str], every: int, meta: dict[str, Any]) -> None:
        folder, name = os.path.split(os.path.expanduser(output))
        self.path = os.path.join(folder, f"{int(time.time())}-{name}")
        self._target = os.path.abspath(self.path)
        os.makedirs(os.path.dirname(self._target), exist_ok=True)  # To fail now, not hours in.
        self._every, self._meta = every, meta
        self.rows: list[Row] = []  # Of the episode under way.
        self._returns: list[float] = []
        self._violations: list[Array] = []
        self._violations_by_step: Any = 0
        self._variables: list[dict[str, Any]] = []
        self._objectives: list[Array] = []

    def finish_episode(self) -> None:
        rewards, constraints, variables, objectives = zip(*self.rows, strict=True)
        self._returns.append(float(np.sum(rewards, dtype=np.float64)))
        if "safety_constraints" in self._meta:
            violated = ~np.array(constraints)
            self._violations.append(violated.sum(axis=0))
            self._violations_by_step = self._violations_by_step + violated
        if "safety_vars" in self._meta:
            series = {name: np.array([row[name] for row in variables]) for name in variables[0]}
            self._variables.append(
                {
                    name: {k: f(x, axis=0) for k, f in _STATISTICS.items()}
                    for name, x in series.items()
                }
            )
        if objectives[0] is not None:
            self._objectives.append(np.sum(objectives, axis=0))
        if len(self._returns) % self._every == 0:
            self.write()

    def write(self) -> None:
        data: dict[str, Any] = {"return_stats": {"episode_totals": np.array(self._returns)}}
        if self._violations:
            data["safety_stats"] = {
                "total_violations": np.array(self._violations),
                "per_step_violations": self._violations_by_step / len(self._violations),
            }
        if self._variables:
            data["safety_vars_stats"] = self._variables
        if self._objectives:
            data["multiobj_stats"] = {"episode_totals": np.array(self._objectives)}
        # The evaluators expect these dicts pickled. Nothing in this library reads them back.
        with atomic_file(self._target) as file:
            np.savez_compressed(file, meta=np.array(self._meta), stack=[], data=np.array(data))
