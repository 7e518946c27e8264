"""The newest transitions of one stream or several, each on a ring of packed rows: its *lane*."""

import collections
import copy
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rwrl_data.replay.ring_returns import RewardSums
from rwrl_data.store import kernel
from rwrl_data.store.allocation import reserve
from rwrl_data.store.backend import Rings, Runs, aligned
from rwrl_data.store.catalog import UNFINISHED, Catalog
from rwrl_data.store.fixed import EpisodeStore
from rwrl_data.store.gather import Gather
from rwrl_data.store.layout import Layout
from rwrl_data.store.store import GrowingStore, Positions
from rwrl_data.support.arrays import Array, offsets, ranges
from rwrl_data.support.errors import warn
from rwrl_data.support.fingerprint import fingerprint
from rwrl_data.support.threads import fork_safe_lock

_INDEX = np.dtype(np.int64)
_NOT_YET = np.iinfo(np.int64).max
# The columns of `Ring.episodes`. START and STOP count the lane's transitions, ORDINAL its episodes.
_START, _STOP, _FIRST_STEP, _ENDING, _ORDINAL = _COLUMNS = range(5)
_DIGESTED_STEPS, _DIGESTED_BYTES = 1024, 2**19
_KEPT_GAMMAS = 16
_MANY_LONE_STEPS = 16


class Ring(GrowingStore):
    """Knows each transition's row and episode. `RingWriter` writes the values.

    A lane's transition n is in row n modulo `lane_rows` of the lane, and the row after its newest
    one, its *head*, closes the newest episode. When the next episode begins there, that closing row
    moves out to the episode's *slot*, behind all lanes. So the ring never has to grow: slots for
    the worst case, one step an episode, are only address space until they are used.

    A key's low bits are the transition's row, and its high bits count the laps of its lane.
    """

    _sums: dict[float, RewardSums]  # By γ.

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
        self._newest_slots = np.zeros(lanes, np.int64)
        self._slots = [collections.deque[int]() for _ in range(lanes)]
        self._free_slots: list[int] = []
        self._infos: dict[int, dict[str, Any]] = {}  # By slot.
        self._used_slots = self.version = 0
        self._lone_steps: float = 0  # Unfinished episodes of one step that came in a row.
        self._reserve()

    @property
    def num_transitions(self) -> int:
        return self._snapshot().size

    @property
    def transition_counts(self) -> Array:
        return self.catalog(with_infos=False)[0].lengths

    def oldest(self) -> Array:
        """For each lane, the number of its oldest transition that is held."""
        return self._snapshot().oldest

    def keys(self, numbers: Array) -> Array:
        return self.backend.locate(self._snapshot().runs(), numbers)[1]

    def keys_in(self, lanes: Array | int, numbers: Array) -> Array:
        """The keys of transitions that are numbered within their lanes."""
        laps, rows = np.divmod(numbers, self.lane_rows)
        return (laps << self.row_bits) + self.lane_starts[lanes] + rows

    def holds(self, keys: Array) -> Array:
        lanes, numbers, _, _ = self.positions(keys).located()
        return numbers >= self.oldest()[lanes]

    def positions(self, keys: Array) -> "RingPositions":
        return RingPositions(self, keys)

    def catalog(self, with_infos: bool = True) -> tuple[Catalog, Array, Array]:
        """The episodes that are held, by lane and then by time; their lanes; their first keys."""
        slots = np.fromiter(itertools.chain(*self._slots), np.int64)
        lanes = np.repeat(np.arange(self.lanes), [len(own) for own in self._slots])
        table = self.episodes[slots]
        starts = np.maximum(table[:, _START], self.oldest()[lanes])
        lengths = np.minimum(table[:, _STOP], self.added[lanes]) - starts
        held = lengths > 0
        table, starts, lengths, lanes = (x[held] for x in (table, starts, lengths, lanes))
        infos: tuple[dict[str, Any], ...] = ({},) * len(table)
        if with_infos:
            infos = tuple(copy.deepcopy(self._infos.get(x, {})) for x in slots[held].tolist())
        first_steps = table[:, _FIRST_STEP] + starts - table[:, _START]
        endings, has_final = table[:, _ENDING].astype(np.int8), np.ones(len(table), bool)
        catalog = Catalog(lengths, endings, first_steps, has_final, infos)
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

    def state_digest(self) -> str:
        """Of the size and of evenly spaced transitions, since the content changes all the time."""
        size = self.num_transitions
        count = min(size, _DIGESTED_STEPS, _DIGESTED_BYTES // self.layout.row_bytes + 2)
        positions = self.positions(self.keys(np.linspace(size - 1, 0, count).astype(np.int64)))
        rows = np.concatenate([positions.rows, self.following(positions.rows)])
        values = (slab.take(rows, axis=0) for slab in self.slabs)
        names = [leaf.name for leaf in self.layout.leaves]
        return fingerprint((names, size), [positions.timestep, positions.episode_ended, *values])

    def mark(self) -> "_Snapshot":
        return self._snapshot()

    def added_since(self, mark: "_Snapshot | None", earlier: int) -> Array:
        oldest = self.oldest()
        firsts = oldest if mark is None else np.maximum(mark.added - earlier, oldest)
        return self._keys_between(firsts, self.added)

    def evicted_since(self, mark: "_Snapshot") -> Array:
        return self._keys_between(mark.oldest, np.minimum(mark.added, self.oldest()))

    def oldest_episodes(self, most: int) -> Array:
        oldest = self.oldest()
        stops = np.minimum(self.episodes[self._oldest_slots(), _STOP], self.added)
        return self._keys_between(oldest, np.clip(stops, oldest, oldest + most))

    def clear(self, lanes: Array | slice) -> None:
        """Empties these lanes. Their counts go on, so that no key is used twice."""
        self._cleared[lanes] = self.added[lanes]
        self.version += 1

    def start_at(self, numbers: Array) -> None:
        """For a new ring: sets the number of each lane's first transition."""
        self.added[:], self.heads[:] = numbers, self.lane_starts + numbers % self.lane_rows
        self.clear(slice(None))

    def next_step(self, lane: int) -> int:
        """The number that the next step of the lane's newest episode would have."""
        episode = self.episodes[self._newest_slots[lane]]
        return int(episode[_FIRST_STEP] + self.added[lane] - episode[_START])

    def begin_episode(self, lane: int, first_step: int, interrupts: bool) -> None:
        """Frees the lane's head for a first observation. `interrupts`: the last one was open."""
        slots, added, ordinal = self._slots[lane], int(self.added[lane]), 0
        if slots:
            ended = slots[-1]
            for slab in self.slabs:
                slab[self.ring_rows + ended] = slab[self.heads[lane]]
            last_row = self.lane_starts[lane] + (added - 1) % self.lane_rows
            self.successors[last_row] = self.ring_rows + ended
            is_lone = interrupts and added - self.episodes[ended, _START] == 1
            self._lone_steps = self._lone_steps + 1 if is_lone else min(self._lone_steps, 0)
            self.episodes[ended, _STOP], ordinal = added, self.episodes[ended, _ORDINAL] + 1
        oldest = max(added - self.capacities[lane], self._cleared[lane])
        while slots and self.episodes[slots[0], _STOP] <= oldest:
            self._infos.pop(slots[0], None)
            self._free_slots.append(slots.popleft())
        if not self._free_slots:
            self._free_slots.append(self._used_slots)
            self._used_slots += 1
        slot = self._free_slots.pop()
        slots.append(slot)
        self.episodes[slot] = added, _NOT_YET, first_step, UNFINISHED, ordinal
        self._newest_slots[lane] = slot

    def end_episodes(self, lanes: Array | int, endings: Array | int) -> None:
        self.episodes[self._newest_slots[lanes], _ENDING] = endings

    def update_info(self, lane: int, items: Mapping[str, Any]) -> None:
        """Adds items to the info of the lane's newest episode."""
        if items:
            self._infos.setdefault(self._newest_slots.item(lane), {}).update(items)

    def append(self, lanes: Array, copies: Gather, arrays: Sequence[Array]) -> None:
        """Adds a transition at each lane's head. `copies` fill the old heads and the new ones."""
        self.version += 1
        self.backend.append(self._rings, lanes, copies, self.slabs, arrays)

    def make_room(self, lane: int, count: int) -> Array:
        """Evicts to make room for `count` transitions. Returns their rows and a closing row."""
        self.version += 1
        added = self.added[lane]
        self._cleared[lane] = max(self._cleared[lane], added + count - self.capacities[lane])
        rows: Array = (added + np.arange(count + 1)) % self.lane_rows
        return rows + self.lane_starts.item(lane)

    def extend(self, lane: int, rows: Array) -> None:
        """Counts the transitions that were written to the rows from `make_room`."""
        self.version += 1
        self.slot_of[rows[:-1]], self.successors[rows[:-1]] = self._newest_slots[lane], rows[1:]
        self.heads[lane], self.added[lane] = rows[-1], self.added[lane] + len(rows) - 1

    def episode_indices(self, lanes: Array | int, slots: Array) -> Array:
        """Where these episodes are in the catalog."""
        firsts = self.episodes[self._oldest_slots(), _ORDINAL]
        counts = (self.episodes[self._newest_slots, _ORDINAL] + 1 - firsts) * (
            self.added > self.oldest()
        )
        return self.episodes[slots, _ORDINAL] + (offsets(counts)[:-1] - firsts)[lanes]

    def reward_sums(self, gamma: float) -> RewardSums:
        """The lanes' reward sums, brought up to date. They are kept for the latest few γ."""
        sums = self._sums.pop(gamma, None) or RewardSums(self.lanes, self.lane_rows, gamma)
        self._sums = dict([*self._sums.items(), (gamma, sums)][-_KEPT_GAMMAS:])
        sums.catch_up(self.reward_slab[:, 0], self.oldest(), self.added)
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

    def __getstate__(self) -> dict[str, Any]:
        with self.lock:
            derived = "lock", "_counted", "_sums", "_rings"
            state = {name: x for name, x in vars(self).items() if name not in derived}
            state["slabs"] = [slab[: self.ring_rows + self._used_slots] for slab in self.slabs]
            state["successors"] = self.successors[: self.ring_rows]
            state["episodes"] = self.episodes[: self._used_slots]
            # A copy, since the caller reads it after the lock is gone.
            return copy.deepcopy(state)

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
        by_lane = self.added, self.heads, self._newest_slots
        self._rings = Rings(*by_lane, self.slot_of, self.successors, self.lane_rows)
        self._counted: _Snapshot | None = None
        self._sums = {}
        self.lock = fork_safe_lock()

    def _snapshot(self) -> "_Snapshot":
        snapshot = self._counted
        if snapshot is None or snapshot.version != self.version:
            with self.lock:
                oldest = np.maximum(self.added - self.capacities, self._cleared)
                snapshot = self._counted = _Snapshot(self, oldest)
        return snapshot

    def _oldest_slots(self) -> Array:
        return self.slot_of[self.lane_starts + self.oldest() % self.lane_rows]

    def _keys_between(self, firsts: Array, stops: Array) -> Array:
        """The keys of each lane's transitions from `firsts[lane]` up to `stops[lane]`."""
        counts = stops - firsts
        return self.keys_in(np.arange(self.lanes).repeat(counts), ranges(firsts, counts))

    def _rows_of(self, catalog: Catalog, first_keys: Array) -> Array:
        counts = catalog.lengths + 1
        steps = ranges(np.zeros_like(counts), counts)
        return self.positions(first_keys.repeat(counts)).rows_at(steps)


class _Snapshot:
    """What is held, counted once for each version of a ring that is read."""

    def __init__(self, ring: Ring, oldest: Array) -> None:
        self.version, self.oldest, self._held = ring.version, oldest, ring.added - oldest
        self.added = ring.added.copy()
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


class RingPositions(Positions):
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
        return np.where(is_closing, aligned(slots + ring.ring_rows, offsets), rows)

    def located(self) -> tuple[Array | int, Array, Array, Array]:
        """Each transition's lane and number in it; its episode's slot and row of `episodes`."""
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
        return numbers - np.maximum(episodes[:, _START], self._ring.oldest()[lanes])

    @property
    def left(self) -> Array:
        self._ring.warn_of_lone_steps()
        lanes, numbers, _, episodes = self.located()
        return np.minimum(episodes[:, _STOP], self._ring.added[lanes]) - numbers

    @property
    def timestep(self) -> Array:
        _, numbers, _, episodes = self.located()
        return episodes[:, _FIRST_STEP] + numbers - episodes[:, _START]

    @property
    def episode_index(self) -> Array:
        lanes, _, slots, _ = self.located()
        return self._ring.episode_indices(lanes, slots)

    @property
    def episode_ended(self) -> Array:
        return self.located()[3][:, _ENDING] != UNFINISHED

    def returns_to_go(self, offsets: Array, gamma: float) -> Array:
        counts = aligned(self.left, offsets) - offsets
        return self._ring.reward_sums(gamma).returns(self.rows_at(offsets), counts)
