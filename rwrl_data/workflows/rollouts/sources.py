"""Where a job's environments come from: one that is given, copies of it, or a function."""

import copy
from collections.abc import Callable
from typing import Any

from rwrl_data.environments.gym.from_gymnasium import FromGymnasium, as_dm_env
from rwrl_data.environments.gym.to_gymnasium import GymnasiumEnvironment
from rwrl_data.environments.reseeding import reseeded
from rwrl_data.environments.settings import Settings, seed_number


def is_maker(source: Any) -> bool:
    return callable(source) and not hasattr(source, "observation_spec")


def made_by(make: Callable[[int], Any], seed: int) -> Any:
    """Gymnasium's environments take their seed at the reset, so `make` may leave it unused."""
    try:
        environment = as_dm_env(make(seed))
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next is None:  # The call itself failed.
            raise TypeError(f"A function for the environment must take a seed: {error}") from None
        raise
    if isinstance(environment, FromGymnasium):
        environment.reseed(seed)
    return environment


def fresh_environment(source: Any, seed: int) -> Any:
    """One that no earlier episode has touched: reseeding alone would keep a wrapper's state."""
    if is_maker(source):
        return made_by(source, seed)
    environment = copy.deepcopy(source)
    if not reseeded(environment, seed):
        raise ValueError(
            "With workers or num_envs, each episode has its own seed, and this environment has "
            "no method reseed(seed). Pass a function from a seed to the environment."
        )
    return environment


def settings_of(environment: Any) -> Settings | None:
    """Those of one of our environments. A user's wrapper around one has none."""
    is_ours = hasattr(type(environment), "factory")
    settings: Settings | None = environment.settings if is_ours else None
    return settings


def own_seed(environment: Any) -> int:
    """The seed that one of our environments was given, also behind Gymnasium, or else 0."""
    adapted = as_dm_env(environment)
    if isinstance(adapted, FromGymnasium):
        inner = adapted.env.unwrapped
        own = inner.given_seed if isinstance(inner, GymnasiumEnvironment) else None
    else:
        own = environment.seed if settings_of(environment) else None
    return 0 if own is None else seed_number(own)
