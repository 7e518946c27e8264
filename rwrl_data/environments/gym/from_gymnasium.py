"""A Gymnasium environment as a dm_env one, for recording and evaluating."""

from typing import Any

import dm_env
import gymnasium

from rwrl_data.environments.gym.spaces import member_of, spec_of
from rwrl_data.environments.gym.to_gymnasium import GymnasiumEnvironment, info_of_state
from rwrl_data.environments.safety import broken_constraints, constraint_names

# What one of our environments goes on telling from behind Gymnasium's wrappers.
_SHOWN = frozenset({"task", "perturbation", "has_schedule", "logs_path", "dataset_mean"})


def as_dm_env(environment: Any) -> Any:
    """Adapts a Gymnasium environment to dm_env. Any other is returned as it is."""
    if isinstance(environment, gymnasium.vector.VectorEnv):
        raise TypeError(
            "Pass one Gymnasium environment, not a vector of them. For batches of observations, "
            "give rd.evaluate num_envs=."
        )
    return FromGymnasium(environment) if isinstance(environment, gymnasium.Env) else environment


def latest_info(environment: Any) -> dict[str, Any]:
    """The latest step's info. Our tasks have theirs also as dm_env, or if a wrapper drops it."""
    own = info_of_state(environment)
    if not constraint_names(environment):
        del own["cost"]
    given = environment.info if isinstance(environment, FromGymnasium) else {}
    return own | {key: value for key, value in given.items() if value is not None}


class FromGymnasium(dm_env.Environment):  # type: ignore[misc]
    """`info` is the latest step's. `cost` and `success` are those in it, or else None."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        self.env, self.cost, self.success = env, None, None
        self.info: dict[str, Any] = {}
        self._seed: int | None = None

    @property
    def name(self) -> str:
        return self.env.spec.id if self.env.spec else type(self.env.unwrapped).__qualname__

    @property
    def is_cost_foreign(self) -> bool:
        """Whether `cost` is from another library's environment or wrapper, not from our task."""
        is_ours = isinstance(self.env.unwrapped, GymnasiumEnvironment)
        return not is_ours or self.cost != int(broken_constraints(self).sum())

    def reseed(self, seed: int) -> None:
        self._seed = seed

    def reset(self) -> dm_env.TimeStep:
        observation, _ = self.env.reset(seed=self._seed)
        self._seed = self.cost = self.success = None
        self.info = {}
        return dm_env.restart(observation)

    def step(self, action: Any) -> dm_env.TimeStep:
        action = member_of(self.env.action_space, action)
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.info, self.cost = info, info.get("cost")
        self.success = info.get("success", info.get("is_success"))
        if terminated:
            return dm_env.termination(reward, observation)
        return (dm_env.truncation if truncated else dm_env.transition)(reward, observation)

    def observation_spec(self) -> Any:
        return spec_of(self.env.observation_space)

    def action_spec(self) -> Any:
        return spec_of(self.env.action_space)

    def __getattr__(self, name: str) -> Any:
        if name in _SHOWN and isinstance(ours := self.env.unwrapped, GymnasiumEnvironment):
            return getattr(ours.environment, name)
        raise AttributeError(name)
