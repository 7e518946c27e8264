"""Where some transitions of a ring are: their rows, and their places in their episodes."""

import math

import numpy as np

from rwrl_data.replay.ring_returns import LaneSums
from rwrl_data.store.backend import aligned
from rwrl_data.store.catalog import UNFINISHED
from rwrl_data.store.lanes import GrowingStore
from rwrl_data.store.layout import Leaf
from rwrl_data.store.store import Positions
from rwrl_data.support.arrays import Array, offsets
from rwrl_data.support.errors import warn

# The columns of `episodes`. START and STOP count the lane's transitions, ORDINAL its episodes.
START, STOP, FIRST_STEP, ENDING, ORDINAL = EPISODE_COLUMNS = range(5)
_SUMS_KEPT = _MANY_LONE_STEPS = 16


class RingIndex(GrowingStore):
    """What reading needs to know of a `Ring`, which keeps it up to date.

    Attributes:
        added: for each lane, the number of transitions that it has had.
        episodes: a row for each slot.
        slot_of: for each row of the lanes, its episode's slot.
        newest_slots: for each lane, the slot of its newest episode.
    """

    added: Array
    episodes: Array
    slot_of: Array
    newest_slots: Array
    _lone_steps: float
    _sums: dict[tuple[Leaf, float], LaneSums]  # By leaf and γ.

    def positions(self, keys: Array) -> "RingPositions":
        return RingPositions(self, keys)

    def oldest_episodes(self) -> tuple[Array, Array]:
        episodes = self.episodes[self.oldest_slots()]
        return episodes[:, START], np.clip(episodes[:, STOP], self.oldest(), self.added)

    def oldest_slots(self) -> Array:
        """For each lane that holds a transition, the slot of its oldest episode."""
        return self.slot_of[self.lane_starts + self.oldest() % self.lane_rows]

    def episode_indices(self, lanes: Array | int, slots: Array) -> Array:
        """Where these episodes are in the catalog."""
        firsts = self.episodes[self.oldest_slots(), ORDINAL]
        counts = (self.episodes[self.newest_slots, ORDINAL] + 1 - firsts) * (
            self.added > self.oldest()
        )
        return self.episodes[slots, ORDINAL] + (offsets(counts)[:-1] - firsts)[lanes]

    def lane_sums(self, leaf: Leaf, gamma: float) -> LaneSums:
        """The sums of a leaf, brought up to date. They are kept for the latest few γ."""
        key, kept = (leaf, gamma), _SUMS_KEPT + len(self.layout.leaves)
        sums = self._sums.pop(key, None) or LaneSums(self.lanes, self.lane_rows, leaf.width, gamma)
        self._sums = dict([*self._sums.items(), (key, sums)][-kept:])
        sums.catch_up(self.columns(leaf), self.oldest(), self.added)
        return sums

    def warn_of_lone_steps(self) -> None:
        """Warns, once, if many steps in a row were each an episode of their own."""
        if self._lone_steps >= _MANY_LONE_STEPS:
            count, self._lone_steps = self._lone_steps, -math.inf
            warn(
                f"Each of the buffer's last {count:,} steps began a new episode, since it didn't "
                "start where the one before led. So n-step returns and windows stop after one "
                "step. For parallel environments, make the buffer with num_envs=."
            )


class RingPositions(Positions):
    def __init__(self, ring: RingIndex, keys: Array) -> None:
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
