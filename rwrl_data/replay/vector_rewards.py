"""What `reward_weights` does to the leaves of a buffer or a collector, and to what it is given."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rwrl_data.core.objectives import HAS_OBJECTIVES, OBJECTIVES, check_presence, weighted_reward
from rwrl_data.core.samples import Transition
from rwrl_data.store.fixed import EpisodeStore
from rwrl_data.store.layout import Layout, Leaf
from rwrl_data.support.arrays import TEXT, Array, as_array
from rwrl_data.support.errors import counted

Weights = tuple[float, ...]
NAME = OBJECTIVES[1]


def objectives_leaf(weights: Weights) -> Leaf:
    return Leaf(OBJECTIVES, (len(weights),), np.dtype(np.float32), per_observation=False)


def without_objectives(reward: Any, extras: Any) -> tuple[Any, Any]:
    """A transition's vector reward and other extras. A sample has the vector among its extras."""
    if not isinstance(extras, Mapping) or NAME not in extras:
        return reward, extras
    vector = as_array(extras[NAME], f"extras:{NAME}")
    array = as_array(reward, "reward")
    if array.shape == vector.shape and not np.array_equal(array, vector):
        raise ValueError(
            f"The vector reward is stored as the extra {NAME!r}, but the transition has "
            "another extra of that name. Rename it."
        )
    return vector, {name: x for name, x in extras.items() if name != NAME}


def with_vector_reward(example: Transition, weights: Weights) -> Transition:
    """The example with a vector as its reward. A single number there is only a placeholder."""
    reward, extras = without_objectives(example.reward, example.extras)
    is_placeholder = as_array(reward, "reward").ndim == 0
    return example._replace(
        reward=np.zeros(len(weights)) if is_placeholder else reward, extras=extras
    )


def check_objectives(store: EpisodeStore, weights: Weights) -> None:
    """For episodes whose rewards are to be weighted."""
    for mask in store.layout.under(*HAS_OBJECTIVES):
        check_presence(store.values_at(mask, store.rows_with(mask)))
    leaf = next((x for x in store.layout.leaves if x.path == OBJECTIVES), None)
    if leaf is None:
        raise ValueError(
            f"reward_weights needs the extra {NAME!r}, which these episodes lack. Record or load "
            "them with reward_weights, or make the buffer without."
        )
    if leaf.shape != (len(weights),) or leaf.per_observation or leaf.dtype == TEXT:
        raise ValueError(
            f"reward_weights has {counted(len(weights), 'weight')}, but the episodes' {NAME!r} "
            f"is {leaf.describe()}. Give one weight for each of a step's objectives."
        )


def reweighted(slabs: Sequence[Array], layout: Layout, weights: Weights) -> list[Array]:
    """The rows with the rewards of these weights, whichever they had. `slabs` stay as they are."""
    rows = list(slabs)
    rewards = rows[layout.reward_slab] = rows[layout.reward_slab].copy()
    rewards[:, 0] = weighted_reward(layout.view(slabs, *layout.under(*OBJECTIVES)), weights)
    return rows
