"""`multiobj_spec`: objectives beside the task's reward."""

from typing import Any

import numpy as np

from rwrl_data.environments.options import Options
from rwrl_data.support.arrays import Array


class SafetyObjective:
    """The share of constraints that hold."""

    def get_objectives(self, task: Any) -> Array:
        return np.array([task.constraints_obs.mean()])

    def merge_reward(self, task: Any, physics: Any, reward: float, coeff: float) -> float:
        return (1 - coeff) * reward + coeff * float(task.constraints_obs.mean())


class Objectives:
    def __init__(self, options: Options, task: Any) -> None:
        self.observed = options.switch("observed")
        self._mixed, self._coeff = options.switch("reward"), options.number("coeff", high=1)
        objective = options.get("objective")
        if objective == "safety":
            if not task.safety_enabled:
                raise ValueError("The objective 'safety' needs safety_spec={'enable': True}.")
            objective = SafetyObjective
        needed = ["get_objectives", *["merge_reward"] * self._mixed]
        if not (callable(objective) and all(hasattr(objective, x) for x in needed)):
            raise ValueError(
                f"{options.place('objective')} must be 'safety', or a class with get_objectives "
                f"and merge_reward, not {objective!r}."
            )
        self._make, self._objective, self._task = objective, objective(), task

    @classmethod
    def of(cls, spec: Any, task: Any) -> "Objectives | None":
        keys = ("objective", "reward", "coeff", "observed")
        options = Options.if_enabled("multiobj_spec", spec, *keys)
        task.latest_objectives = np.empty(0) if options else None
        return cls(options, task) if options else None

    def values(self, reward: float) -> Array:
        """The task's own reward, then the other objectives."""
        values = np.append(reward, self._objective.get_objectives(self._task))
        self._task.latest_objectives = values  # Wrappers show the task, as they do for safety.
        return values

    def example(self) -> Array:
        """Like `values`, from a fresh objective, so that one with a state is not disturbed."""
        return np.append(0.0, self._make().get_objectives(self._task))

    def mix(self, physics: Any, reward: float) -> Any:
        if not self._mixed:
            return reward
        return self._objective.merge_reward(self._task, physics, reward, self._coeff)


def latest_objectives(environment: Any) -> Array | None:
    """The objectives in the environment's present state. None unless it has a `multiobj_spec`."""
    return getattr(getattr(environment, "task", None), "latest_objectives", None)
