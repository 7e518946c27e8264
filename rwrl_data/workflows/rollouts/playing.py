"""An environment's episodes as the arrays that are stored."""

import copy
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tree

from rwrl_data.core.episode import Episode, raw_episode
from rwrl_data.store.catalog import RawEpisode
from rwrl_data.store.layout import DISCOUNT, REWARD, Layout, Leaf
from rwrl_data.support import nests
from rwrl_data.support.arguments import whole_number
from rwrl_data.support.arrays import as_array
from rwrl_data.support.nests import Nest, Path
from rwrl_data.workflows.rollouts.policies import Actor


def recorded_layout(environment: Any, as_published: bool) -> Layout:
    """By the specs. In the published sets all is float32, and a scalar has width 1."""
    float32 = np.dtype(np.float32)
    specs = {"observation": environment.observation_spec(), "action": environment.action_spec()}
    leaves = [
        Leaf(path, tuple(spec.shape), spec.dtype, per_observation=path[0] == "observation")
        for path, spec in _by_path(specs).items()
    ]
    if as_published:
        leaves = [dataclasses.replace(x, shape=x.shape or (1,), dtype=float32) for x in leaves]
    return Layout([*leaves, *(Leaf(path, (), float32, False) for path in (REWARD, DISCOUNT))])


def play(environment: Any, actor: Actor, max_steps: int | None) -> Iterator[tuple[Nest, Any]]:
    """An episode's time steps, each with the action that led to it; None for the first."""
    actor.start_episode()
    step = environment.reset()
    yield None, step
    for _ in (
        itertools.count() if max_steps is None else range(whole_number("max_steps", max_steps))
    ):
        if step.last():
            return
        action = actor.act(step.observation)
        step = environment.step(copy.deepcopy(action))  # Some environments write into it.
        yield action, step


def roll_out(environment: Any, actor: Actor, layout: Layout, max_steps: int | None) -> RawEpisode:
    """One episode, cut off as truncated after `max_steps`."""
    columns: dict[Path, list[Any]] = {leaf.path: [] for leaf in layout.leaves}

    def keep(**fields: Nest) -> None:
        for path, value in _by_path(fields).items():
            if path not in columns:
                raise ValueError(f"{nests.path_name(path)!r} is not in the environment's specs.")
            columns[path].append(np.array(value))  # The environment may reuse its arrays.

    for action, step in play(environment, actor, max_steps):
        keep(observation=step.observation)
        if action is not None:
            keep(action=action, reward=step.reward, discount=step.discount)
    leaves = {leaf.path: _stacked(leaf, columns[leaf.path]) for leaf in layout.leaves}
    return leaves, raw_episode(Episode(**nests.unflatten(leaves.items())))[1]


def _by_path(fields: dict[str, Nest]) -> dict[Path, Any]:
    """An item of a tuple is named by its position."""
    return {tuple(map(str, path)): leaf for path, leaf in tree.flatten_with_path(fields)}


def _stacked(leaf: Leaf, rows: list[Any]) -> Any:
    array = as_array(rows, leaf.name)
    if array.size != len(rows) * leaf.width:
        raise ValueError(
            f"The environment gave {leaf.name!r} the shape {array.shape[1:]}, "
            f"but its spec says {leaf.shape}."
        )
    return array.astype(leaf.dtype, copy=False).reshape(len(rows), *leaf.shape)
