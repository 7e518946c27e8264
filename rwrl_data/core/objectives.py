"""Vector rewards: they are kept as the extra `objectives`, and the reward is their weighted sum."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from rwrl_data.support.arrays import TEXT, Array, as_array
from rwrl_data.support.errors import counted
from rwrl_data.support.nests import Path

OBJECTIVES: Path = ("extras", "objectives")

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
        raise ValueError(
            f"reward_weights has {counted(len(weights), 'weight')}, but a reward has "
            f"{counted(objectives.shape[-1] if objectives.ndim else 1, 'value')}. Give one for each."
        )
    total = np.zeros(objectives.shape[:-1])
    for number, weight in enumerate(weights):  # Unlike `@`, this rounds alike in any batch.
        if weight:
            total += weight * objectives[..., number].astype(np.float64)
    return total.astype(np.float32)


def vector_reward_advice(size: int) -> str:
    """For the error about a reward of `size` values that came without weights."""
    example = [1] * size if size <= 8 else "[...]"
    return (
        f"For a vector reward, pass a weight for each objective, as in reward_weights={example}. "
        "The vector is then kept as the extra 'objectives'."
    )
