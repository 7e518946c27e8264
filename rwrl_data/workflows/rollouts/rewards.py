"""A step's reward as one number, where the environment has several objectives."""

from typing import Any

import numpy as np

from rwrl_data.core.objectives import vector_reward_advice, weighted_reward
from rwrl_data.environments.gym.from_gymnasium import latest_info
from rwrl_data.environments.objectives import latest_objectives
from rwrl_data.support.arrays import Array, as_array


def scalar_reward(
    environment: Any, reward: Any, weights: tuple[float, ...] | None
) -> tuple[Any, Array | None]:
    """The latest step's reward as a number, and the objectives of which it is the weighted sum."""
    if weights is None:
        if not isinstance(reward, float) and (size := np.size(reward)) > 1:
            raise ValueError(
                f"The environment's reward has {size} values. {vector_reward_advice(size)}"
            )
        return reward, None
    objectives = as_array(reward, "reward")
    if objectives.ndim == 0 and latest_objectives(environment) is not None:
        objectives = as_array(latest_info(environment)["objectives"], "objectives")
    if objectives.ndim != 1:
        raise ValueError(
            "reward_weights is for an environment with a vector reward or a multiobj_spec, and "
            f"this one's reward has the shape {objectives.shape}. Leave reward_weights out."
        )
    objectives = objectives.astype(np.float32)
    return weighted_reward(objectives, weights), objectives
