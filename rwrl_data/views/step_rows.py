"""Each step as one row of numbers: observation, action, reward and reward-to-go."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rwrl_data.core.arguments import fraction
from rwrl_data.core.arrays import TEXT, Array, ranges
from rwrl_data.core.episodes import Episodes
from rwrl_data.core.layout import DISCOUNT, REWARD
from rwrl_data.core.selection import Names, select
from rwrl_data.views.fields import Stored
from rwrl_data.views.gather import Cuts, Rows, flat_reader

_CHUNK_VALUES = 200_000


class Columns(NamedTuple):
    """Where each field is in a row."""

    observation: slice
    action: slice
    reward: slice
    reward_to_go: slice


def join(episodes: Episodes, *, gamma: float = 0.99, keys: Names | None = None) -> Array:
    """Float32 [steps, columns]: the flat observation, the flat action, reward and reward-to-go.

    Reward-to-go at t is r[t+1] + γ·r[t+2] + … within the episode, so 0 at its last step.
    `keys` picks observation leaves.
    """
    steps = StepRows(episodes, gamma, keys)
    joined = np.empty((len(steps), steps.width), np.float32)
    for start, rows in steps.chunks():
        joined[start : start + len(rows)] = rows
    return joined


class StepRows:
    """The rows of `join`, made a few at a time."""

    def __init__(self, episodes: Episodes, gamma: float, keys: Names | None) -> None:
        if not isinstance(episodes, Episodes):
            raise TypeError(f"Expected Episodes, not a {type(episodes).__name__}.")
        self.episodes, self.gamma = episodes, fraction("gamma", gamma)
        self.observation = select(episodes.layout.under("observation"), keys, flat=True)
        self._action = episodes.layout.under("action")
        for leaf in self._action:
            if leaf.dtype == TEXT:
                raise ValueError(f"{leaf.name!r} is text, which can't be in a row of numbers.")
        action = sum(leaf.width for leaf in self.observation)
        reward = action + sum(leaf.width for leaf in self._action)
        self.width = reward + 2
        self.columns = Columns(
            *map(slice, (0, action, reward, reward + 1), (action, reward, reward + 1, reward + 2))
        )

    def __len__(self) -> int:
        return int(self.episodes.lengths.sum())

    def chunks(self) -> Iterator[tuple[int, Array]]:
        """The number of a step and the rows from it on, in pieces that fit the cache."""
        if not len(self):
            return
        layout, blocks = self.episodes.layout, self.episodes.blocks
        bounds, [reward] = self.episodes.catalog.row_offsets, layout.under(*REWARD)
        # The discount lies next to the reward, so it holds the last column's place at no cost.
        leaves = [*self.observation, *self._action, reward, *layout.under(*DISCOUNT)]
        read, cuts = flat_reader(layout, Stored(leaves, 1)), Cuts(blocks)
        # An episode's closing row has reward 0, so every step has a next row to take its sum from.
        later = self.episodes.returns_by_row(self.gamma)[1:]
        stored, size = ranges(bounds[:-1], self.episodes.lengths), _CHUNK_VALUES // self.width + 1
        for start in range(0, len(stored), size):
            rows = read(Rows(cuts, stored[start : start + size]))
            rows[:, -1] = later[stored[start : start + size]]
            yield start, rows
