"""Where some transitions of a ring are: their rows, and their places in their episodes."""

from typing import TYPE_CHECKING

import numpy as np

from rwrl_data.store.backend import aligned
from rwrl_data.store.catalog import UNFINISHED
from rwrl_data.store.layout import Leaf
from rwrl_data.store.store import Positions
from rwrl_data.support.arrays import Array

if TYPE_CHECKING:
    from rwrl_data.replay.ring import Ring

# The columns of `Ring.episodes`. START and STOP count the lane's transitions, ORDINAL its episodes.
START, STOP, FIRST_STEP, ENDING, ORDINAL = EPISODE_COLUMNS = range(5)


class RingPositions(Positions):
    def __init__(self, ring: "Ring", keys: Array) -> None:
        self._ring, self._keys = ring, keys
        self.rows: Array = keys & ring.row_mask
        self._located: tuple[Array | int, Array, Array, Array] | None = None

    def rows_at(self, offsets: Array) -> Array:
        ring, (lanes, numbers, slots, episodes) = self._ring, self.located()
        wanted = aligned(numbers, offsets) + offsets
        rows = wanted - wanted // ring.lane_rows * ring.lane_rows
        if ring.lanes > 1:
            rows += aligned(ring.lane_starts.take(lanes), offsets)
        is_closing = wanted == aligned(episodes[..., STOP], offsets)
        return np.where(is_closing, aligned(slots + ring.ring_rows, offsets), rows)

    def located(self) -> tuple[Array | int, Array, Array, Array]:
        """Each transition's lane and number in it; its episode's slot and row of `episodes`."""
        if self._located is None:
            self._located = self._locate()
        return self._located

    def _locate(self) -> tuple[Array | int, Array, Array, Array]:
        ring, slots = self._ring, self._ring.slot_of.take(self.rows)
        return *ring.numbers_of(self._keys), slots, ring.episodes.take(slots, axis=0)

    @property
    def before(self) -> Array:
        lanes, numbers, _, episodes = self.located()
        return numbers - np.maximum(episodes[..., START], self._ring.oldest()[lanes])

    @property
    def left(self) -> Array:
        self._ring.warn_of_lone_steps()
        lanes, numbers, _, episodes = self.located()
        return np.minimum(episodes[..., STOP], self._ring.added[lanes]) - numbers

    @property
    def timestep(self) -> Array:
        _, numbers, _, episodes = self.located()
        return episodes[..., FIRST_STEP] + numbers - episodes[..., START]

    @property
    def episode_index(self) -> Array:
        lanes, _, slots, _ = self.located()
        return self._ring.episode_indices(lanes, slots)

    @property
    def episode_ended(self) -> Array:
        return self.located()[3][..., ENDING] != UNFINISHED

    def sums_to_go(self, leaf: Leaf, offsets: Array, gamma: float) -> Array:
        counts = aligned(self.left, offsets) - offsets
        rows = self.rows_at(offsets) * (counts > 0)  # A closing row may lie outside the lanes.
        return self._ring.lane_sums(leaf, gamma).to_go(rows, counts)
