"""Vector rewards: they are kept as the extra `objectives`, and the reward is their weighted sum."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from rwrl_data.store.layout import REWARD
from rwrl_data.support.arrays import TEXT, Array, as_array
from rwrl_data.support.errors import counted
from rwrl_data.support.nests import Path

OBJECTIVES: Path = ("extras", "objectives")
HAS_OBJECTIVES: Path = ("extras", "objectives_present")  # The mask, where some steps lack them.

RewardWeights: TypeAlias = Sequence[float] | Array


def checked_reward_weights(given: Any) -> tuple[float, ...] | None:
    """A weight may be negative, as a cost's is."""
    if given is None:
        return None
    try:
        weights = as_array(given, "reward_weights")
    except (TypeError, ValueError):
        weights = np.empty(0)
    if weights.dtype == TEXT or weights.ndim != 1 or not np.isfinite(weights).all():
        weights = np.empty(0)
    if not weights.any():
        raise ValueError(
            "reward_weights must have a finite number for each objective, not all 0, such as "
            f"[1, 0.5]; not {given!r}."
        )
    return tuple(weights.astype(float).tolist())


def weighted_reward(objectives: Array, weights: tuple[float, ...]) -> Array:
    """The float32 reward of vectors [..., objectives]. An objective of weight 0 doesn't count."""
    if objectives.shape[-1:] != (len(weights),):
        size = objectives.shape[-1] if objectives.ndim else 1
        raise ValueError(
            f"reward_weights has {counted(len(weights), 'weight')}, but a reward has "
            f"{counted(size, 'value')}. Give one for each."
        )
    total = np.zeros(objectives.shape[:-1])
    for number, weight in enumerate(weights):  # Unlike `@`, this rounds alike in any batch.
        if weight:
            total += weight * objectives[..., number].astype(np.float64)
    return total.astype(np.float32)


def is_vector_reward(shape: tuple[int, ...]) -> bool:
    """Whether rewards of this shape are [steps, objectives]. [steps, 1] is a scalar a step."""
    return len(shape) == 2 and shape[1] > 1


def with_weighted_reward(
    leaves: Mapping[Path, Array], weights: tuple[float, ...]
) -> dict[Path, Array]:
    """The leaves, with the weighted sum of a vector reward, or else of the extra `objectives`."""
    rewards = leaves.get(REWARD)
    if rewards is None or not rewards.ndim or rewards.dtype == TEXT:
        raise ValueError("'reward' must be an array of numbers, with a row for each step.")
    if is_vector_reward(rewards.shape):
        if any(path[:2] == OBJECTIVES for path in leaves):
            raise ValueError(
                "The vector reward is to become the extra 'objectives', but there is one already. "
                "Give that another name; in a file, with rename= (--rename)."
            )
        objectives = rewards
    else:
        objectives = _stored_objectives(leaves, len(rewards))
    objectives = objectives.astype(np.float32, copy=False)
    return {**leaves, OBJECTIVES: objectives, REWARD: weighted_reward(objectives, weights)}


def _stored_objectives(leaves: Mapping[Path, Array], steps: int) -> Array:
    objectives = leaves.get(OBJECTIVES)
    if objectives is None or objectives.ndim != 2 or objectives.dtype == TEXT:
        raise ValueError(
            "reward_weights needs a vector of numbers for each step, but neither the reward nor an "
            "extra 'objectives' is one. Leave the option out, or give the vectors that name."
        )
    if len(objectives) != steps:
        raise ValueError(
            "reward_weights needs the extra 'objectives' with a row for each step, and not for "
            "each observation. Leave the option out, and write the sum with episodes.relabel."
        )
    if HAS_OBJECTIVES in leaves:
        check_presence(leaves[HAS_OBJECTIVES][-steps:])
    return objectives


def check_presence(has_objectives: Array) -> None:
    if not has_objectives.all():
        raise ValueError(
            "Some steps lack their 'objectives', as 'objectives_present' shows, so reward_weights "
            "would make their rewards 0. Select the episodes that have them."
        )


def vector_reward_advice(size: int) -> str:
    """For the error about a reward of `size` values that came without weights."""
    example = [1] * size if size <= 8 else "[...]"
    return (
        f"For a vector reward, pass a weight for each objective, as in reward_weights={example}. "
        "The vector is then kept as the extra 'objectives'."
    )
