"""Plays an episode, and turns its steps into the arrays that a recording stores."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import tree

from rwrl_data.core.episode import Episode, raw_episode
from rwrl_data.core.objectives import OBJECTIVES
from rwrl_data.store.catalog import RawEpisode
from rwrl_data.store.layout import DISCOUNT, REWARD, Layout, Leaf
from rwrl_data.support import nests
from rwrl_data.support.arrays import Array, as_array
from rwrl_data.support.nests import Nest, Path
from rwrl_data.workflows.rollouts.info_extras import InfoExtras
from rwrl_data.workflows.rollouts.playing import Player
from rwrl_data.workflows.rollouts.policies import Actor
from rwrl_data.workflows.rollouts.rewards import scalar_reward


def recorded_layout(environment: Any, as_published: bool) -> Layout:
    """The specs as a layout. `as_published` makes all leaves float32, and scalars of width 1."""
    float32 = np.dtype(np.float32)
    specs = {"observation": environment.observation_spec(), "action": environment.action_spec()}
    leaves = [
        Leaf(path, tuple(spec.shape), spec.dtype, per_observation=path[0] == "observation")
        for path, spec in _by_path(specs).items()
    ]
    if as_published:
        leaves = [dataclasses.replace(x, shape=x.shape or (1,), dtype=float32) for x in leaves]
    return Layout([*leaves, *(Leaf(path, (), float32, False) for path in (REWARD, DISCOUNT))])


def recorded_episode(player: Player, actor: Actor, layout: Layout, kept: InfoExtras) -> RawEpisode:
    """The next episode in the actor's environment, with its extras and the policy's."""
    columns: dict[Path, list[Any]] = {leaf.path: [] for leaf in layout.leaves}
    extras: list[dict[Path, Array]] = []
    infos: list[dict[str, Any]] = []

    def keep(**fields: Nest) -> None:
        for path, value in _by_path(fields).items():
            if path not in columns:
                raise ValueError(f"{nests.path_name(path)!r} is not in the environment's specs.")
            columns[path].append(np.array(value))  # The environment may reuse its arrays.

    moves = player.play([actor])
    _, step, _, _ = next(moves)
    keep(observation=step.observation)
    perturbation = getattr(actor.environment, "perturbation", None)
    is_perturbed = isinstance(perturbation, Mapping) and perturbation
    info = {"perturbation": copy.deepcopy(perturbation)} if is_perturbed else {}
    for _, step, action, step_extras in moves:
        extras.append(_copied_extras(step_extras))
        infos.append(kept.of_step(actor.environment))
        reward, objectives = scalar_reward(actor.environment, step.reward, player.reward_weights)
        if objectives is not None:
            if any(path[:2] == OBJECTIVES for path in extras[-1]):
                raise ValueError(
                    "With reward_weights, the vector reward is kept as the extra 'objectives', "
                    "and the policy gives one of that name too. Rename the policy's."
                )
            infos[-1]["objectives"] = objectives
        keep(observation=step.observation, action=action, reward=reward, discount=step.discount)
    leaves = {leaf.path: _stacked(leaf, columns[leaf.path]) for leaf in layout.leaves}
    fields = nests.unflatten({**leaves, **kept.joined(infos, _stacked_extras(extras))}.items())
    return raw_episode(Episode(**fields, info=info))


def _copied_extras(extras: Mapping[str, Any]) -> dict[Path, Array]:
    leaves = nests.flatten(extras, ("extras",)) if extras else {}
    return {path: as_array(x, nests.path_name(path)).copy() for path, x in leaves.items()}


def _stacked_extras(steps: list[dict[Path, Array]]) -> dict[Path, Array]:
    for number, step in enumerate(steps):
        if differing := step.keys() ^ steps[0].keys():
            raise ValueError(
                f"The policy gave {nests.path_name(min(differing))!r} at only one of the steps 0 "
                f"and {number}. Its extras must have the same keys at every step."
            )
    # `[()]` unwraps a 0-d array, so that strings are stacked as strings.
    columns = {path: [step[path][()] for step in steps] for path in steps[0]}
    return {path: as_array(rows, nests.path_name(path)) for path, rows in columns.items()}


def _by_path(fields: dict[str, Nest]) -> dict[Path, Any]:
    """The leaves by their paths. In a tuple, an item's key is its position."""
    return {tuple(map(str, path)): leaf for path, leaf in tree.flatten_with_path(fields)}


def _stacked(leaf: Leaf, rows: list[Any]) -> Any:
    array = as_array(rows, leaf.name)
    if array.size != len(rows) * leaf.width:
        raise ValueError(
            f"The environment gave {leaf.name!r} the shape {array.shape[1:]}, "
            f"but its spec says {leaf.shape}."
        )
    return array.astype(leaf.dtype, copy=False).reshape(len(rows), *leaf.shape)
