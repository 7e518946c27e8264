"""Stores that grow: how the transitions of their lanes are numbered, and what their keys are."""

import abc

import numpy as np

from rwrl_data.store.backend import Runs
from rwrl_data.store.store import Store
from rwrl_data.support.arrays import Array, ranges


class GrowingStore(Store):
    """Each *lane* numbers its transitions from 0, and evicts the oldest.

    Transition n has place n modulo `lane_rows` in its lane. A key's low bits are that place,
    counted through all lanes, and its high bits count the laps of its lane.
    """

    is_fixed = False
    _counted: "Snapshot | None" = None

    def __init__(self, lanes: int, lane_rows: int) -> None:
        self.lanes, self.lane_rows, self.ring_rows = lanes, lane_rows, lanes * lane_rows
        self.row_bits = self.ring_rows.bit_length()
        self.row_mask = np.array((1 << self.row_bits) - 1, np.int64)
        self.lane_starts = np.arange(lanes, dtype=np.int64) * lane_rows

    @abc.abstractmethod
    def _held_numbers(self) -> tuple[Array, Array]:
        """New arrays: each lane's oldest number that is held, and the number after its newest."""

    @abc.abstractmethod
    def oldest_episodes(self) -> tuple[Array, Array]:
        """For each lane, the numbers at which its oldest episode began and stops."""

    @property
    def num_transitions(self) -> int:
        return self.snapshot().size

    def snapshot(self) -> "Snapshot":
        snapshot = self._counted
        if snapshot is None or snapshot.version != self.version:
            with self.lock:
                snapshot = self._counted = Snapshot(self, *self._held_numbers())
        return snapshot

    def oldest(self) -> Array:
        """For each lane, the number of its oldest transition that is held."""
        return self.snapshot().oldest

    def keys(self, numbers: Array) -> Array:
        return self.backend.locate(self.snapshot().runs(), numbers)[1]

    def keys_in(self, lanes: Array | int, numbers: Array) -> Array:
        """The keys of transitions that are numbered within their lanes."""
        laps, rows = np.divmod(numbers, self.lane_rows)
        return (laps << self.row_bits) + self.lane_starts[lanes] + rows

    def keys_between(self, firsts: Array, stops: Array) -> Array:
        """The keys of each lane's transitions from `firsts[lane]` up to `stops[lane]`."""
        counts = stops - firsts
        return self.keys_in(np.arange(self.lanes).repeat(counts), ranges(firsts, counts))

    def numbers_of(self, keys: Array) -> tuple[Array | int, Array]:
        """The inverse of `keys_in`."""
        rows, laps = keys & self.row_mask, keys >> self.row_bits
        if self.lanes == 1:
            return 0, rows + laps * self.lane_rows
        lanes = rows // self.lane_rows
        return lanes, rows + (laps - lanes) * self.lane_rows

    def holds(self, keys: Array) -> Array:
        lanes, numbers = self.numbers_of(keys)
        return numbers >= self.oldest()[lanes]

    def added_since(self, mark: "Snapshot | None", earlier: int) -> Array:
        """The keys added since `mark` (or ever, for None), and `earlier` keys before them."""
        now = self.snapshot()
        firsts = now.oldest if mark is None else np.maximum(mark.added - earlier, now.oldest)
        return self.keys_between(firsts, now.added)

    def evicted_since(self, mark: "Snapshot") -> Array:
        """The keys of the transitions that were held at `mark`, and are gone now."""
        return self.keys_between(mark.oldest, np.minimum(mark.added, self.oldest()))


class Snapshot:
    """What is held, counted once for each version of a store that is read."""

    def __init__(self, store: GrowingStore, oldest: Array, added: Array) -> None:
        self.version, self.oldest, self.added = store.version, oldest, added
        self.held = added - oldest
        self.size = int(np.add.reduce(self.held))
        self._lane_rows, self._lane_starts = store.lane_rows, store.lane_starts
        self._row_bits = store.row_bits
        self._runs: Runs | None = None

    def runs(self) -> Runs:
        """From transitions' numbers to their keys, which ascend by 1 within a lane's lap."""
        if self._runs is None:
            held = self.held
            laps, rows = np.divmod(self.oldest, self._lane_rows)
            ends, shifts = np.empty((2, len(held), 2), np.int64)
            ends[:, 1] = held.cumsum()
            starts = ends[:, 1] - held
            ends[:, 0] = starts + np.minimum(held, self._lane_rows - rows)
            shifts[:, 0] = (laps << self._row_bits) + self._lane_starts + rows - starts
            shifts[:, 1] = shifts[:, 0] + ((1 << self._row_bits) - self._lane_rows)
            self._runs = Runs(ends.ravel(), shifts.ravel())
        return self._runs
