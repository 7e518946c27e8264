"""A rollout: a step's arguments, each with a first axis of time.

It is parsed as one step of time × environments rows, so that it means what a step means.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from rwrl_data.core.presence import mask_path
from rwrl_data.replay.step_fields import wrong_rollout_shape
from rwrl_data.replay.step_parser import StepOptions, StepParser
from rwrl_data.replay.tracker import EpisodeTracker, Steps
from rwrl_data.replay.vector_steps import FINAL_STEP_KEYS, NEXT_STEP, SAME_STEP, Infos, InfosByTime
from rwrl_data.store.layout import Leaf
from rwrl_data.support import nests
from rwrl_data.support.arrays import Array, as_array
from rwrl_data.support.errors import counted
from rwrl_data.support.nests import Nest, Path

_BOOLS = bool, np.bool_  # One of these stands for all rows.


def length_of(observation: Nest, num_envs: int | None) -> int:
    """The number of time steps, as the observation has it. The other values must agree."""
    name = "observation"
    while type(observation) is not np.ndarray and isinstance(observation, Mapping) and observation:
        key, observation = next(iter(observation.items()))
        name += f"{nests.DELIMITER}{key}"
    shape = (
        observation.shape if hasattr(observation, "shape") else as_array(observation, name).shape
    )
    if not shape or (num_envs and shape[1:2] != (num_envs,)):
        axes = f"time, {counted(num_envs, 'environment')}" if num_envs else "time"
        is_swapped = len(shape) > 1 and shape[0] == num_envs
        advice = " If its axes are [environments, time], pass x.swapaxes(0, 1) for each value x."
        raise ValueError(
            f"A rollout's {name!r} must have the shape [{axes}, ...], not {list(shape)}."
            + advice * is_swapped
        )
    return int(shape[0])


def info_columns(
    info: Any, leaves: Mapping[Path, Leaf], length: int, tracker: EpisodeTracker
) -> dict[Leaf, Array]:
    """The rows of the stored info `leaves`, if `info` has a whole array for each. That is quick.

    Otherwise none: masks and final infos decide step by step where a value comes from.
    """
    if not leaves or not isinstance(info, Mapping) or tracker.autoreset == SAME_STEP:
        return {}
    columns, leading = {}, (length, tracker.num_envs) if tracker.num_envs else (length,)
    for path, leaf in leaves.items():
        values = info.get(path[1])
        is_plain = len(path) == 2 and f"_{path[1]}" not in info and mask_path(path) not in leaves
        if not is_plain or getattr(values, "shape", None) != leading + leaf.shape:
            return {}
        if isinstance(values, np.ndarray) and values.dtype.hasobject:  # None marks an absent value.
            return {}
        rows = length * tracker.width
        columns[leaf] = as_array(values, f"info:{path[1]}").reshape(rows, *leaf.shape)
    return columns


class RolloutParser(StepParser):
    """For rollouts of `length` steps. Row t·width + e is environment e's at time t."""

    def __init__(self, parser: StepParser, length: int) -> None:
        self.parser, self.length = parser, length
        super().__init__(*parser.arguments, length=length)
        self._batched_keys = parser._batched_keys
        self._column_shapes = [self._leading, (*self._leading, 1)]
        self._column_shapes += [(length,)] * (self._tracker.width == 1)

    def of_rollout(
        self, observation: Nest, action: Nest, reward: Any, following: Nest, options: StepOptions
    ) -> Steps:
        """See `Collector.add_steps`."""
        terminated, truncated, discount, active, *rest = options
        if self._weights is None:
            reward = self._column(reward, "reward")
        if discount is not None:
            discount = self._column(discount, "discount")
        if type(terminated) not in _BOOLS:
            terminated = self._column(terminated, "terminated")
        if type(truncated) not in _BOOLS:
            truncated = self._column(truncated, "truncated")
        if type(active) not in _BOOLS:
            active = self._column(active, "active")
        options = StepOptions(terminated, truncated, discount, active, *rest)
        return self.of_step(observation, action, reward, following, options)

    def _column(self, value: Any, name: str) -> Array:
        """One number for each row."""
        array = value if type(value) is np.ndarray else as_array(value, name)
        if array.shape not in self._column_shapes:
            raise wrong_rollout_shape(name, array.shape, self._leading, ())
        return array.ravel()

    def _resetting(self, resets: Array | None) -> Array | None:
        first, width = self._tracker.resetting, self._tracker.width
        if self._tracker.autoreset != NEXT_STEP or (first is None and resets is None):
            return None
        rows = np.zeros(width + self._width, bool)
        rows[:width] = False if first is None else first
        rows[width:] = False if resets is None else resets
        return rows[: self._width]

    def _infos(self, given: Any, name: str, keys: Collection[str] | None) -> Infos:
        if isinstance(given, Mapping):
            if keys is not None:  # As in a step, what is not needed is not looked at.
                needed = {*keys, *FINAL_STEP_KEYS}
                given = {k: x for k, x in given.items() if needed & {k, str(k).removeprefix("_")}}
            if not given:
                return self._no_infos
            given = self._by_time(given, name)
        elif not isinstance(given, Sequence):
            raise TypeError(f"{name} must be a dict of stacked values, or a list by time.")
        elif len(given) != self.length:
            raise ValueError(
                f"{name} has {counted(len(given), 'item')} for a rollout of "
                f"{counted(self.length, 'step')}. Give one for each, as for a single step."
            )
        of_step = super()._infos
        return InfosByTime([of_step(x, name, keys) for x in given], self._tracker.width)

    def _by_time(self, stacked: Any, name: str) -> Sequence[Any]:
        """An item for each time step. A single value holds for all."""
        if isinstance(stacked, Mapping):
            parts = {key: self._by_time(x, f"{name}:{key}") for key, x in stacked.items()}
            return [{key: x[time] for key, x in parts.items()} for time in range(self.length)]
        if not isinstance(stacked, list | tuple) and getattr(stacked, "ndim", 0) == 0:
            return [stacked] * self.length
        if not isinstance(stacked, list | tuple | np.ndarray):
            stacked = as_array(stacked, name)  # A device's array is slow to index.
        if len(stacked) != self.length:
            raise ValueError(
                f"{name!r} has {counted(len(stacked), 'row')} for a rollout of "
                f"{counted(self.length, 'step')}. Give it a first axis of time."
            )
        if getattr(stacked, "ndim", 2) == 1 and stacked.dtype != object and self._tracker.width > 1:
            raise ValueError(
                f"{name!r} has the shape [{self.length}], and so no axis of environments. Give it "
                f"the shape [{self.length}, {self._tracker.width}, ...]."
            )
        return list(stacked)

    def _place(self, row: int) -> str:
        time, env = divmod(row, self._tracker.width)
        return f"environment {env} at time {time}"


def parser_for(length: int, parser: StepParser, last: RolloutParser | None) -> RolloutParser:
    """Rollouts mostly have one length, so the last parser usually serves."""
    if last is not None and last.parser is parser and last.length == length:
        return last
    return RolloutParser(parser, length)
