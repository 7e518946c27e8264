"""From the task's readings, as one vector, to the observation that the agent gets."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from dm_env import specs

from rwrl_data.environments.options import Options
from rwrl_data.environments.stages import InBlocks
from rwrl_data.support.arrays import Array

_NO_DUMMIES = np.zeros(0, np.float32)


class Observer:
    """Cuts readings into the task's keys, then adds `constraints`, the dummies and `multiobj`."""

    def __init__(
        self,
        example: Mapping[str, Any],
        vectors: Collection[str],
        dimensionality_spec: Any,
        flat: bool,
        rng: np.random.Generator,
    ) -> None:
        self._flat, self.size = flat, 0
        self._cuts: list[tuple[str, slice, tuple[int, ...] | None]] = []
        for key, value in example.items():
            is_vector = key in vectors or np.ndim(value) == 1
            shape = None if is_vector else np.shape(value)
            self._cuts.append((key, slice(self.size, self.size + np.size(value)), shape))
            self.size += np.size(value)
        key = "num_random_state_observations"
        dummies = Options.if_enabled("dimensionality_spec", dimensionality_spec, key).count(key)
        self._dummy_keys = [(f"dummy-{number}", (number, ...)) for number in range(dummies)]
        self._rng, self._dummies = rng, InBlocks(self._draw_dummies)

    def join(self, observation: Mapping[str, Any]) -> Array:
        """The task's observation as a new vector."""
        readings = np.empty(self.size)
        for key, cut, shape in self._cuts:
            readings[cut] = observation[key].ravel() if shape else observation[key]
        return readings

    def observe(self, readings: Array, constraints: Array | None, objectives: Array | None) -> Any:
        dummies = next(self._dummies) if self._dummy_keys else _NO_DUMMIES
        return self._arrange(readings, constraints, dummies, objectives)

    def spec(self, constraints: Array | None, objectives: Array | None) -> Any:
        dummies = np.zeros(len(self._dummy_keys), np.float32)
        example = self._arrange(np.zeros(self.size), constraints, dummies, objectives)
        if self._flat:
            return specs.Array(example.shape, example.dtype, "observations")
        return {key: specs.Array(x.shape, x.dtype, key) for key, x in example.items()}

    def _draw_dummies(self, count: int) -> Array:
        return self._rng.standard_normal((count, len(self._dummy_keys)), np.float32)

    def _arrange(
        self, readings: Array, constraints: Array | None, dummies: Array, objectives: Array | None
    ) -> Any:
        if self._flat:
            parts = [x for x in (readings, constraints, dummies, objectives) if x is not None]
            return np.concatenate(parts, dtype=np.float32)
        readings = readings.astype(np.float32)
        observation = {
            key: readings[cut] if shape is None else readings[cut].reshape(shape)
            for key, cut, shape in self._cuts
        }
        if constraints is not None:
            observation["constraints"] = constraints.copy()
        for key, index in self._dummy_keys:
            observation[key] = dummies[index]
        if objectives is not None:
            observation["multiobj"] = objectives.astype(np.float32)
        return observation
