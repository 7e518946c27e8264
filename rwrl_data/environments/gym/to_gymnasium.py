"""A dm_env environment as a Gymnasium one, and our tasks in Gymnasium's registry."""

from typing import Any

import gymnasium
import numpy as np

from rwrl_data.environments.domains import DOMAINS
from rwrl_data.environments.gym.spaces import member_of, space_of
from rwrl_data.environments.making import environment
from rwrl_data.environments.objectives import latest_objectives
from rwrl_data.environments.safety import broken_constraints
from rwrl_data.environments.settings import try_reseed
from rwrl_data.support.arguments import flag
from rwrl_data.support.errors import unknown_name, warn


def to_gymnasium(
    env: Any, *, render_mode: str | None = None, widen_scalars: bool = False
) -> gymnasium.Env[Any, Any]:
    """A `dm_env` environment as a Gymnasium one.

    A last step with the discount 0 is `terminated`, and any other `truncated`. `info["cost"]` is
    the number of constraints that the new state breaks. With a `multiobj_spec`,
    `info["objectives"]` has the task's own reward, then the other objectives. `reset(seed=)`
    reseeds all noise too.

    Args:
        env: one from `rd.environment` or `rd.environment_for`, or any other.
        render_mode: 'rgb_array', for Gymnasium's wrappers that ask for it.
        widen_scalars: gives the observation's scalars the shape (1,), as Stable-Baselines3's
            `MultiInputPolicy` needs.

    Returns:
        The Gymnasium environment. `unwrapped.environment` is `env`.

    Example:
        >>> env = rd.to_gymnasium(rd.environment(None, "cartpole", "swingup", time_limit=0.01))
        >>> observation, info = env.reset(seed=0)
        >>> env.step([0.0])[2:]
        (False, True, {'cost': 0.0})
    """
    if not hasattr(env, "observation_spec"):
        raise TypeError(f"to_gymnasium takes a dm_env environment, not {env!r}.")
    return GymnasiumEnvironment(env, render_mode, flag("widen_scalars", widen_scalars))


def info_of_state(env: Any) -> dict[str, Any]:
    """The info for a `dm_env` environment's present state. No delay or noise touches it."""
    info: dict[str, Any] = {"cost": float(np.count_nonzero(broken_constraints(env)))}
    if (objectives := latest_objectives(env)) is not None:
        info["objectives"] = objectives.astype(np.float32)
    return info


class GymnasiumEnvironment(gymnasium.Env[Any, Any]):
    """See `to_gymnasium`."""

    def __init__(self, env: Any, render_mode: str | None, widen_scalars: bool = False) -> None:
        modes = ["rgb_array"] if hasattr(env, "physics") else []
        if render_mode not in (None, *modes):
            raise unknown_name("render_mode", render_mode, [None, *modes])
        self.environment, self.render_mode, self._is_under_way = env, render_mode, False
        # `reset(seed=)` replaces the environment's own.
        self.given_seed = env.seed if hasattr(env, "settings") and hasattr(env, "factory") else None
        self.metadata = {"render_modes": modes}
        if hasattr(env, "control_timestep"):
            self.metadata["render_fps"] = max(round(1 / env.control_timestep()), 1)
        self.observation_space = space_of(env.observation_spec(), (1,) if widen_scalars else ())
        self.action_space = space_of(env.action_spec())

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None and not try_reseed(self.environment, seed % 2**32):
            warn("This environment has no method reseed(seed), so reset(seed=) does nothing.")
        step, self._is_under_way = self.environment.reset(), True
        return self._observation(step), self._info()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self._is_under_way:  # dm_env would reset, and that would pass for a step.
            raise gymnasium.error.ResetNeeded("No episode is under way. Call reset() first.")
        step = self.environment.step(action)
        self._is_under_way, terminated = not step.last(), bool(step.last() and step.discount == 0)
        truncated = step.last() and not terminated
        return self._observation(step), float(step.reward), terminated, truncated, self._info()

    def render(self) -> Any:
        from rwrl_data.environments.simulator import render

        return render(self.environment.physics)

    def close(self) -> None:
        self.environment.close()

    def _observation(self, step: Any) -> Any:
        return member_of(self.observation_space, step.observation)

    def _info(self) -> dict[str, Any]:
        return info_of_state(self.environment)


def register_tasks() -> None:
    for domain in DOMAINS.values():
        for task in domain.tasks:
            name, own = f"rwrl_data/{domain.name}-{task}-v0", {"domain": domain.name, "task": task}
            if name not in gymnasium.registry:
                gymnasium.register(name, f"{__name__}:make_task", kwargs=own)


def make_task(
    combined_challenge: str | None = None,
    render_mode: str | None = None,
    *,
    widen_scalars: bool = False,
    **keywords: Any,
) -> gymnasium.Env[Any, Any]:
    env = environment(combined_challenge, **keywords)
    return to_gymnasium(env, render_mode=render_mode, widen_scalars=widen_scalars)
