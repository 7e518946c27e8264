"""`environment()` and `challenge()`. The simulator loads with the first call."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rwrl_data.environments.combined import LEVELS, combined_specs
from rwrl_data.environments.domains import DOMAINS
from rwrl_data.environments.settings import LogOutput, Seed, Settings
from rwrl_data.support.arguments import flag, real_number, whole_number
from rwrl_data.support.errors import unknown_name
from rwrl_data.support.task_names import challenge_name, task_name

SPECS = (
    "delay_spec",
    "noise_spec",
    "perturb_spec",
    "dimensionality_spec",
    "safety_spec",
    "multiobj_spec",
)
BACKENDS = ("rwrl_data", "realworldrl_suite")


def environment(
    combined_challenge: str | None,
    domain: str,
    task: str,
    log_output: LogOutput = None,
    environment_kwargs: Mapping[str, Any] | None = None,
    *,
    seed: Seed = None,
    time_limit: float | None = None,
    backend: str = "rwrl_data",
    isolate_episodes: bool = False,
    **challenge_specs: Any,
) -> Any:
    """A Real-World RL task as a single-precision `dm_env.Environment`.

    Args:
        combined_challenge: None or 'none', 'easy', 'medium' or 'hard'.
        domain: 'cartpole', 'walker', 'quadruped', 'humanoid' or 'manipulator'.
        task: such as 'walk', with or without 'realworld_'.
        log_output: 'folder/name.npz', to log to 'folder/{unix seconds}-name.npz'.
        environment_kwargs: `flat_observation`, `log_safety_vars`, `log_every`, and for cartpole
            `n_sub_steps` or `control_timestep`.
        seed: fixes the starting states and all noise.
        time_limit: in seconds. By default an episode has 1,000 steps.
        backend: 'realworldrl_suite' wraps the original package instead.
        isolate_episodes: clear delay lines and noise counters at each reset.
        challenge_specs: `delay_spec`, `noise_spec`, `perturb_spec`, `dimensionality_spec`,
            `safety_spec`, `multiobj_spec`, and for manipulator `fully_observable`.

    Returns:
        The environment. It also has dm_control's `physics` and `task`, the episode's
        `perturbation`, and `reseed(seed)`. It can be pickled, also in mid-episode.

    Raises:
        ValueError: a name is unknown, or a spec is out of its range.

    Example:
        >>> env = rd.environment("easy", "cartpole", "swingup", seed=0)
        >>> env.reset().observation["position"].shape
        (3,)
    """
    level, task = challenge_name(combined_challenge), task_name(task)
    _check("combined_challenge", level, ["none", *LEVELS])
    _check("domain", domain, list(DOMAINS))
    _check(f"task of {domain}", task, list(DOMAINS[domain].tasks))
    _check("backend", backend, list(BACKENDS))
    for name in challenge_specs:
        _check("keyword", name, [*SPECS, *DOMAINS[domain].task_options])
    if time_limit is not None and real_number("time_limit", time_limit, 0, math.inf) == 0:
        raise ValueError("time_limit must be above 0 seconds.")
    if seed is not None and not isinstance(seed, np.random.RandomState):
        real_number("seed", whole_number("seed", seed, minimum=0), 0, 2**32 - 1)
    kwargs, specs = copy.deepcopy((environment_kwargs or {}, challenge_specs))
    settings = Settings(
        level,
        domain,
        task,
        kwargs,
        time_limit,
        backend,
        flag("isolate_episodes", isolate_episodes),
        specs,
    )
    if backend == "realworldrl_suite":
        from rwrl_data.environments.original import original_environment

        return original_environment(settings, seed, log_output)
    from rwrl_data.environments.real_world import RealWorldEnvironment

    return RealWorldEnvironment(settings, seed, log_output)


def challenge(combined_challenge: str | None, domain: str) -> dict[str, Any]:
    """A combined challenge as the specs that it stands for, to edit one of its knobs.

    Args:
        combined_challenge: 'easy', 'medium' or 'hard'. None or 'none' has no specs.
        domain: as in `environment`. It settles which parameter is perturbed, and how far.

    Returns:
        New dicts, such that `rd.environment(None, domain, task, **specs)` is that challenge.

    Raises:
        ValueError: a name is unknown.

    Example:
        >>> specs = rd.challenge("easy", "cartpole")
        >>> specs["delay_spec"]
        {'enable': True, 'actions': 3, 'observations': 3, 'rewards': 10}
        >>> specs["delay_spec"]["actions"] = 12
        >>> env = rd.environment(None, "cartpole", "swingup", **specs)
    """
    name = challenge_name(combined_challenge)
    _check("combined_challenge", name, ["none", *LEVELS])
    _check("domain", domain, list(DOMAINS))
    return combined_specs(name, DOMAINS[domain])


def _check(kind: str, name: object, valid: list[str]) -> None:
    if name not in valid:
        raise unknown_name(kind, name, valid)
