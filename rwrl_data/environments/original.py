"""The original `realworldrl_suite`, in single precision."""

import copy
import functools
import os
from typing import Any

from rwrl_data.environments import simulator  # noqa: F401  (It keeps the suite's import quiet.)
from rwrl_data.environments.settings import LogOutput, Seed, Settings
from rwrl_data.environments.wrappers import SinglePrecision
from rwrl_data.support.task_names import TASK_PREFIX


def original_environment(settings: Settings, seed: Seed, log_output: LogOutput) -> Any:
    if settings.isolate_episodes:
        raise ValueError("realworldrl_suite has no isolate_episodes. Use the default backend.")
    try:
        from realworldrl_suite import environments
    except ModuleNotFoundError as error:
        raise ImportError(
            f"backend='realworldrl_suite' needs that package ({error}). It is not on PyPI: run "
            "`pip install git+https://github.com/google-research/realworldrl_suite`, "
            "or leave `backend` out to use the built-in environments."
        ) from error
    challenge = settings.combined_challenge
    time_limit = {} if settings.time_limit is None else {"time_limit": settings.time_limit}
    inner = environments.load(
        settings.domain,
        TASK_PREFIX + settings.task,
        random=seed,
        log_output=log_output and os.fspath(log_output),
        environment_kwargs=dict(settings.environment_kwargs),
        combined_challenge=None if challenge == "none" else challenge,
        **time_limit,
        **copy.deepcopy(settings.specs),  # The suite writes into them.
    )
    wrapped = SinglePrecision(
        inner, functools.partial(original_environment, settings, log_output=None)
    )
    wrapped.settings, wrapped.seed = settings, seed
    return wrapped
