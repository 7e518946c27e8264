"""The combined challenges, as the specs that they stand for."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from rwrl_data.environments.domain import Domain


class _Level(NamedTuple):
    delay: int
    reward_delay: int
    noise: float
    fault_probability: float
    fault_steps: int
    repetition_steps: int
    dummies: int


LEVELS = {
    "easy": _Level(3, 10, 0.1, 0.01, 1, 1, 10),
    "medium": _Level(6, 20, 0.3, 0.05, 5, 2, 20),
    "hard": _Level(9, 40, 1.0, 0.1, 10, 3, 50),
}


def combined_specs(challenge: str, domain: Domain) -> dict[str, Any]:
    """No two of them share a dict, so that each can be edited alone."""
    if challenge == "none":
        return {}
    level, on = LEVELS[challenge], {"enable": True}
    param, ranges = domain.combined
    low, high = ranges[list(LEVELS).index(challenge)]
    fault = {
        **on,
        "observations_prob": level.fault_probability,
        "observations_steps": level.fault_steps,
    }
    return {
        "delay_spec": {
            **on,
            "actions": level.delay,
            "observations": level.delay,
            "rewards": level.reward_delay,
        },
        "noise_spec": {
            "gaussian": {**on, "actions": level.noise, "observations": level.noise},
            "dropped": dict(fault),
            "stuck": dict(fault),
            "repetition": {**on, "actions_prob": 1.0, "actions_steps": level.repetition_steps},
        },
        "perturb_spec": {**on, "param": param, "scheduler": "uniform", "min": low, "max": high},
        "dimensionality_spec": {**on, "num_random_state_observations": level.dummies},
    }


def with_combined(specs: Mapping[str, Any], challenge: str, domain: Domain) -> dict[str, Any]:
    """The user's `specs` together with the specs of a combined challenge."""
    combined = combined_specs(challenge, domain)
    for name in combined:
        if specs.get(name):
            raise ValueError(
                f"The combined challenge {challenge!r} sets {name} itself. Leave out one of the "
                "two, or edit what rd.challenge gives. Valid beside a combined challenge: "
                "safety_spec, multiobj_spec."
            )
    return {**specs, **combined}
