"""A ring's rows in time order, closing rows included: what sequences are cut from."""

import functools
from typing import Any

import numpy as np

from rwrl_data.replay.ring_positions import ORDINAL, START, STOP, RingIndex, RingPositions
from rwrl_data.store.lanes import GrowingStore
from rwrl_data.store.store import Positions, Room
from rwrl_data.support.arrays import Array, ranges

_ROWS_AT_ONCE = 2**15


class RowOrder:
    """Which row of the ring comes n-th in each lane. It catches up when it is read, not on adding.

    Transition t of a lane's episode e is the lane's row number t + e, since each earlier episode
    has one closing row. So a lane holds at most twice as many rows as transitions.
    """

    def __init__(self, lanes: int, lane_rows: int) -> None:
        self.lane_rows = 2 * lane_rows
        self.rows = np.zeros(lanes * self.lane_rows, np.int64)
        self.is_step = np.zeros(lanes * self.lane_rows, bool)
        self.is_first = np.zeros(lanes * self.lane_rows, bool)
        self._listed = np.zeros(lanes, np.int64)  # Each lane's transitions that the table has.

    def catch_up(self, ring: RingIndex) -> None:
        oldest = ring.oldest()
        while len(lanes := np.flatnonzero(self._listed < ring.added)):
            # The last one again, since its closing row moves when another episode begins.
            firsts = np.maximum(self._listed - 1, oldest)[lanes]
            counts = np.minimum(ring.added[lanes] - firsts, _ROWS_AT_ONCE // len(lanes) + 2)
            each, numbers = lanes.repeat(counts), ranges(firsts, counts)
            positions = ring.positions(ring.keys_in(each, numbers))
            numbers += positions.located()[3][:, ORDINAL]
            own, following = (
                each * self.lane_rows + (numbers + x) % self.lane_rows for x in (0, 1)
            )
            self.rows[following], self.rows[own] = ring.following(positions.rows), positions.rows
            self.is_step[following], self.is_step[own] = False, True
            self.is_first[following], self.is_first[own] = False, positions.is_first
            self._listed[lanes] = firsts + counts


class RingRows(GrowingStore):
    """See `Store.with_every_row`."""

    def __init__(self, ring: RingIndex, order: RowOrder, across_episodes: bool) -> None:
        super().__init__(ring.lanes, order.lane_rows)
        self.ring, self.order, self._across_episodes = ring, order, across_episodes
        self.backend, self.layout, self.slabs = ring.backend, ring.layout, ring.slabs
        self.lock, self.state_digest = ring.lock, ring.state_digest  # type: ignore[method-assign]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.ring.with_every_row, (self._across_episodes,)

    @property
    def version(self) -> int:  # type: ignore[override]
        return self.ring.version

    @property
    def transition_counts(self) -> Array:
        return self.snapshot().held if self._across_episodes else self.ring.transition_counts + 1

    def positions(self, keys: Array) -> Positions:
        self.snapshot()
        return _RowPositions(self, keys)

    def keys_from(self, keys: Array, count: int) -> Array:
        offsets = np.arange(count)
        places = (keys & self.row_mask) % self.lane_rows
        if not len(keys) or places.item(places.argmax()) + count <= self.lane_rows:
            return keys[:, None] + offsets
        lanes, numbers = self.numbers_of(keys[:, None])
        return self.keys_in(lanes, numbers + offsets)

    def room(self, keys: Array) -> Room:
        if not self._across_episodes:
            positions = self.positions(keys)
            return Room(positions.before, positions.left + 1)
        (lanes, numbers), now = self.numbers_of(keys), self.snapshot()
        return Room(numbers - now.oldest[lanes], now.added[lanes] - numbers)

    def oldest_episodes(self) -> tuple[Array, Array]:
        now = self.snapshot()
        if self._across_episodes:  # A lane is one run of rows, whose beginning moves.
            return np.full(self.lanes, -1), now.added
        episodes = self.ring.episodes[self.ring.oldest_slots()]
        stops = np.minimum(episodes[:, STOP], self.ring.added) + episodes[:, ORDINAL] + 1
        return episodes[:, START] + episodes[:, ORDINAL], np.clip(stops, now.oldest, now.added)

    def _held_numbers(self) -> tuple[Array, Array]:
        ring, transitions = self.ring, self.ring.snapshot()
        self.order.catch_up(ring)
        oldest = transitions.oldest + ring.episodes[ring.oldest_slots(), ORDINAL]
        added = transitions.added + ring.episodes[ring.newest_slots, ORDINAL] + 1
        if not transitions.held.all():  # An empty lane has no episode that tells its numbers.
            is_empty = transitions.held == 0
            known = self._counted.added[is_empty] if self._counted else 0
            oldest[is_empty] = added[is_empty] = known
        return oldest, added


class _RowPositions(RingPositions):
    def __init__(self, store: RingRows, keys: Array) -> None:
        self._store, self._ring, self._keys = store, store.ring, keys
        self._places, self._located = keys & store.row_mask, None
        self.rows = store.order.rows.take(self._places)

    @functools.cached_property
    def is_step(self) -> Array:
        return self._store.order.is_step.take(self._places)

    @property
    def is_first(self) -> Array:
        return self._store.order.is_first.take(self._places)

    def _locate(self) -> tuple[Array | int, Array, Array, Array]:
        ring, (lanes, numbers) = self._ring, self._store.numbers_of(self._keys)
        # A closing row is in its episode's slot, or for the newest episode at the lane's head.
        is_moved = self.rows >= ring.ring_rows
        closed = np.where(is_moved, self.rows - ring.ring_rows, ring.newest_slots[lanes])
        slots = np.where(self.is_step, ring.slot_of.take(self.rows, mode="clip"), closed)
        episodes = ring.episodes.take(slots, axis=0)
        return lanes, numbers - episodes[..., ORDINAL], slots, episodes
