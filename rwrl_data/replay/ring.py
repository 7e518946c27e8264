"""The newest transitions of one stream or several, each on a ring of packed rows: its *lane*."""

import collections
import copy
import itertools
import os
import threading
import weakref
from typing import Any

import numpy as np

from rwrl_data.store import kernel
from rwrl_data.store.allocation import reserve
from rwrl_data.store.backend import Runs, aligned
from rwrl_data.store.catalog import UNFINISHED, Catalog
from rwrl_data.store.fixed import EpisodeStore
from rwrl_data.store.layout import Layout
from rwrl_data.store.store import Places, Store
from rwrl_data.support.arrays import Array, offsets, ranges
from rwrl_data.support.fingerprint import fingerprint

_INDEX = np.dtype(np.int64)
_NOT_YET = np.iinfo(np.int64).max
# The columns of `Ring.episodes`. START and STOP count the lane's transitions, ORDINAL its episodes.
_START, _STOP, _FIRST_STEP, _ENDING, _ORDINAL = _COLUMNS = range(5)


class Ring(Store):
    """Keeps the books: which row and episode each transition has. It writes no step's values.

    A lane's transition n is in row n modulo `lane_rows` of the lane, and the row after its newest
    one, its *head*, closes the newest episode. When the next episode begins there, that closing row
    moves out to the episode's *slot*, behind all lanes. So the ring never has to grow: slots for
    the worst case, one step an episode, are only address space until they are used.

    A key's low bits are the transition's row, and its high bits count the laps of its lane.
    """

    is_fixed = False

    def __init__(self, layout: Layout, capacity: int, lanes: int = 1) -> None:
        self.backend, self.layout, self.capacity, self.lanes = kernel.host, layout, capacity, lanes
        # The last lanes are the last to get their step, so the newest transitions favour them.
        self.capacities = capacity // lanes + (np.arange(lanes) >= lanes - capacity % lanes)
        self.lane_rows = int(self.capacities[-1]) + 1
        self.ring_rows = lanes * self.lane_rows
        self.row_bits = self.ring_rows.bit_length()
        self.row_mask = np.array((1 << self.row_bits) - 1, np.int64)
        self.lane_starts = np.arange(lanes, dtype=np.int64) * self.lane_rows
        self.added, self._cleared = np.zeros(lanes, np.int64), np.zeros(lanes, np.int64)
        self.heads = self.lane_starts.copy()
        self.is_open = np.zeros(lanes, bool)  # Whether the newest episode may go on.
        self._newest_slots = np.zeros(lanes, np.int64)
        self._slots = [collections.deque[int]() for _ in range(lanes)]
        self._free_slots: list[int] = []
        self._used_slots = self.version = 0
        self._reserve()

    @property
    def num_transitions(self) -> int:
        return self._census().size

    @property
    def transition_counts(self) -> Array:
        return self.catalog()[0].lengths

    def oldest(self) -> Array:
        """For each lane, the number of its oldest transition that is held."""
        return self._census().oldest

    def keys(self, numbers: Array) -> Array:
        keys: Array = self.backend.locate(self._census().runs(), numbers)[1]
        return keys

    def keys_in(self, lanes: Array | int, numbers: Array) -> Array:
        """The keys of transitions that are numbered within their lanes."""
        laps, rows = np.divmod(numbers, self.lane_rows)
        keys: Array = (laps << self.row_bits) + self.lane_starts[lanes] + rows
        return keys

    def holds(self, keys: Array) -> Array:
        lanes, numbers, _, _ = self.places(keys).located()
        held: Array = numbers >= self.oldest()[lanes]
        return held

    def places(self, keys: Array) -> "RingPlaces":
        return RingPlaces(self, keys)

    def catalog(self) -> tuple[Catalog, Array, Array]:
        """The episodes that are held, by lane and then by time; their lanes; their first keys."""
        slots = np.fromiter(itertools.chain(*self._slots), np.int64)
        lanes = np.repeat(np.arange(self.lanes), [len(own) for own in self._slots])
        table = self.episodes[slots]
        starts = np.maximum(table[:, _START], self.oldest()[lanes])
        lengths = np.minimum(table[:, _STOP], self.added[lanes]) - starts
        table, starts, lengths, lanes = (x[lengths > 0] for x in (table, starts, lengths, lanes))
        first_steps = table[:, _FIRST_STEP] + starts - table[:, _START]
        endings, has_final = table[:, _ENDING].astype(np.int8), np.ones(len(table), bool)
        catalog = Catalog(lengths, endings, first_steps, has_final, tuple({} for _ in lanes))
        return catalog, lanes, self.keys_in(lanes, starts)

    def copy(self, catalog: Catalog, first_keys: Array) -> EpisodeStore:
        """The episodes, or pieces of them, that `catalog` lists and that start at these keys."""
        return EpisodeStore.copied_from(self, self._rows_of(catalog, first_keys), catalog)

    def fingerprint(self) -> str:
        catalog, _, first_keys = self.catalog()
        rows = self._rows_of(catalog, first_keys)
        parts = np.array_split(rows, 1 + len(rows) * self.layout.row_bytes // 2**24)
        values = (
            self.backend.concatenate([self.slabs[slab].take(part, axis=0) for slab in group])
            for group in self.layout.digested_slabs()
            for part in parts
        )
        columns = catalog.lengths, catalog.endings, catalog.first_steps
        return fingerprint([x.name for x in self.layout.leaves], itertools.chain(columns, values))

    def clear(self) -> None:
        """The counts go on, so that no key comes twice."""
        self._cleared, self.is_open[:] = self.added.copy(), False
        self.version += 1

    def next_step(self, lane: int) -> int:
        """The number that the next step of the lane's newest episode would have."""
        episode = self.episodes[self._newest_slots[lane]]
        return int(episode[_FIRST_STEP] + self.added[lane] - episode[_START])

    def begin_episode(self, lane: int, first_step: int) -> None:
        """The lane's head is then free for the first observation."""
        slots, added, ordinal = self._slots[lane], int(self.added[lane]), 0
        if slots:
            ended = slots[-1]
            for slab in self.slabs:
                slab[self.ring_rows + ended] = slab[self.heads[lane]]
            last_row = self.lane_starts[lane] + (added - 1) % self.lane_rows
            self.successors[last_row] = self.ring_rows + ended
            self.episodes[ended, _STOP], ordinal = added, self.episodes[ended, _ORDINAL] + 1
        oldest = max(added - self.capacities[lane], self._cleared[lane])
        while slots and self.episodes[slots[0], _STOP] <= oldest:
            self._free_slots.append(slots.popleft())
        if not self._free_slots:
            self._free_slots.append(self._used_slots)
            self._used_slots += 1
        slot = self._free_slots.pop()
        slots.append(slot)
        self.episodes[slot] = added, _NOT_YET, first_step, UNFINISHED, ordinal
        self._newest_slots[lane], self.is_open[lane] = slot, True

    def end_episodes(self, lanes: Array | int, endings: Array | int) -> None:
        self.episodes[self._newest_slots[lanes], _ENDING] = endings
        self.is_open[lanes] = endings == UNFINISHED

    def step(self, lane: int) -> tuple[int, int]:
        """Books one transition, and gives its row and the row that closes it."""
        row, added = self.heads.item(lane), self.added.item(lane) + 1
        head = lane * self.lane_rows + added % self.lane_rows
        self.slot_of[row], self.successors[row] = self._newest_slots.item(lane), head
        self.heads[lane], self.added[lane] = head, added
        self.version += 1
        return row, head

    def extend(self, lane: int, count: int) -> Array:
        """Books transitions, at most the lane's capacity. It gives their rows and a closing one."""
        rows: Array = (self.added[lane] + np.arange(count + 1)) % self.lane_rows
        rows += self.lane_starts[lane]
        self.slot_of[rows[:-1]], self.successors[rows[:-1]] = self._newest_slots[lane], rows[1:]
        self.heads[lane] = rows[-1]
        self.added[lane] += count
        self.version += 1
        return rows

    def episode_indices(self, lanes: Array | int, slots: Array) -> Array:
        """Where these episodes are in the catalog."""
        oldest_rows = self.lane_starts + self.oldest() % self.lane_rows
        firsts = self.episodes[self.slot_of[oldest_rows], _ORDINAL]
        counts = (self.episodes[self._newest_slots, _ORDINAL] + 1 - firsts) * (
            self.added > self.oldest()
        )
        indices: Array = self.episodes[slots, _ORDINAL] + (offsets(counts)[:-1] - firsts)[lanes]
        return indices

    def __getstate__(self) -> dict[str, Any]:
        with self.lock:
            state = {name: x for name, x in vars(self).items() if name not in ("lock", "_counted")}
            state["slabs"] = [slab[: self.ring_rows + self._used_slots] for slab in self.slabs]
            state["successors"] = self.successors[: self.ring_rows]
            state["episodes"] = self.episodes[: self._used_slots]
            # A copy, since the caller reads it after the lock is gone.
            copied: dict[str, Any] = copy.deepcopy(state)
            return copied

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, backend=kernel.host)
        self._reserve()
        given = [*state["slabs"], state["episodes"], state["slot_of"], state["successors"]]
        arrays = [*self.slabs, self.episodes, self.slot_of, self.successors]
        for array, values in zip(arrays, given, strict=True):
            array[: len(values)] = values

    def _reserve(self) -> None:
        slots, layout = self.capacity + self.lanes, self.layout
        self.slabs = tuple(
            reserve((self.ring_rows + slots, width), dtype, self.ring_rows)
            for width, dtype in zip(layout.widths, layout.dtypes, strict=True)
        )
        self.episodes = reserve((slots, len(_COLUMNS)), _INDEX, 0)
        self.slot_of = np.zeros(self.ring_rows, np.int64)
        self.successors: Array = reserve((self.ring_rows + slots,), _INDEX, self.ring_rows)
        self._counted: _Census | None = None
        self.lock: Any = threading.RLock()
        _RINGS.add(self)

    def _census(self) -> "_Census":
        census = self._counted
        if census is None or census.version != self.version:
            with self.lock:
                oldest = np.maximum(self.added - self.capacities, self._cleared)
                census = self._counted = _Census(self, oldest)
        return census

    def _rows_of(self, catalog: Catalog, first_keys: Array) -> Array:
        counts = catalog.lengths + 1
        steps = ranges(np.zeros_like(counts), counts)
        return self.places(first_keys.repeat(counts)).rows_at(steps)


class _Census:
    """What is held, counted once for each version of a ring that is read."""

    def __init__(self, ring: Ring, oldest: Array) -> None:
        self.version, self.oldest, self._held = ring.version, oldest, ring.added - oldest
        self.size = int(np.add.reduce(self._held))
        self._lane_rows, self._lane_starts = ring.lane_rows, ring.lane_starts
        self._row_bits = ring.row_bits
        self._runs: Runs | None = None

    def runs(self) -> Runs:
        """From transitions' numbers to their keys, which ascend by 1 within a lane's lap."""
        if self._runs is None:
            held = self._held
            laps, rows = np.divmod(self.oldest, self._lane_rows)
            ends, shifts = np.empty((2, len(held), 2), np.int64)
            ends[:, 1] = held.cumsum()
            starts = ends[:, 1] - held
            ends[:, 0] = starts + np.minimum(held, self._lane_rows - rows)
            shifts[:, 0] = (laps << self._row_bits) + self._lane_starts + rows - starts
            shifts[:, 1] = shifts[:, 0] + ((1 << self._row_bits) - self._lane_rows)
            self._runs = Runs(ends.ravel(), shifts.ravel())
        return self._runs


class RingPlaces(Places):
    def __init__(self, ring: Ring, keys: Array) -> None:
        self._ring, self._keys = ring, keys
        self.rows: Array = keys & ring.row_mask
        self._located: tuple[Array | int, Array, Array, Array] | None = None

    def rows_at(self, offsets: Array) -> Array:
        ring, (lanes, numbers, slots, episodes) = self._ring, self.located()
        wanted = aligned(numbers, offsets) + offsets
        rows = wanted - wanted // ring.lane_rows * ring.lane_rows
        if ring.lanes > 1:
            rows += aligned(ring.lane_starts.take(lanes), offsets)
        is_closing = wanted == aligned(episodes[:, _STOP], offsets)
        found: Array = np.where(is_closing, aligned(slots + ring.ring_rows, offsets), rows)
        return found

    def located(self) -> tuple[Array | int, Array, Array, Array]:
        """Each transition's lane and its number in that; its episode's slot and line."""
        if self._located is None:
            ring, slots = self._ring, self._ring.slot_of.take(self.rows)
            lanes = self.rows // ring.lane_rows if ring.lanes > 1 else 0
            laps = self._keys >> ring.row_bits
            numbers = self.rows + (laps - lanes if ring.lanes > 1 else laps) * ring.lane_rows
            self._located = lanes, numbers, slots, ring.episodes.take(slots, axis=0)
        return self._located

    @property
    def before(self) -> Array:
        lanes, numbers, _, episodes = self.located()
        counts: Array = numbers - np.maximum(episodes[:, _START], self._ring.oldest()[lanes])
        return counts

    @property
    def left(self) -> Array:
        lanes, numbers, _, episodes = self.located()
        counts: Array = np.minimum(episodes[:, _STOP], self._ring.added[lanes]) - numbers
        return counts

    @property
    def timestep(self) -> Array:
        _, numbers, _, episodes = self.located()
        steps: Array = episodes[:, _FIRST_STEP] + numbers - episodes[:, _START]
        return steps

    @property
    def episode_index(self) -> Array:
        lanes, _, slots, _ = self.located()
        return self._ring.episode_indices(lanes, slots)

    @property
    def episode_ended(self) -> Array:
        ended: Array = self.located()[3][:, _ENDING] != UNFINISHED
        return ended

    def returns_to_go(self, offsets: Array, gamma: float) -> Array:
        # Each episode that is drawn from is summed once, from its earliest transition that is held.
        ring, before, left = self._ring, self.before, self.left
        _, drawn, episodes = np.unique(self.located()[2], return_index=True, return_inverse=True)
        lengths, own = (before + left)[drawn], ring.places(self._keys[drawn])
        lanes, numbers, _, _ = own.located()
        rows = ranges(numbers - own.before, lengths) % ring.lane_rows
        rows += np.repeat(np.broadcast_to(ring.lane_starts[lanes], lengths.shape), lengths)
        firsts = lengths.cumsum() - lengths
        sums = ring.backend.discounted_sums(ring.reward_slab.take(rows, 0), firsts, lengths, gamma)
        found: Array = sums.take(aligned(firsts[episodes] + before, offsets) + offsets)
        return found


# A forked child has only the forking thread, so no other may be in the middle of a write.
_RINGS: weakref.WeakSet[Ring] = weakref.WeakSet()
_held_for_fork: list[Any] = []


def _before_fork() -> None:
    for ring in list(_RINGS):
        ring.lock.acquire()
        _held_for_fork.append(ring.lock)


def _after_fork() -> None:
    while _held_for_fork:
        _held_for_fork.pop().release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
