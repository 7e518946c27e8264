"""The newest transitions of one stream or several, each on a ring of packed rows: its *lane*."""

import collections
import copy
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rwrl_data.replay.ring_positions import (
    ENDING,
    EPISODE_COLUMNS,
    FIRST_STEP,
    ORDINAL,
    START,
    STOP,
    RingIndex,
)
from rwrl_data.replay.ring_rows import RingRows, RowOrder
from rwrl_data.store import kernel
from rwrl_data.store.allocation import reserve
from rwrl_data.store.backend import Queues, Rings
from rwrl_data.store.catalog import UNFINISHED, Catalog
from rwrl_data.store.fixed import EpisodeStore
from rwrl_data.store.gather import Gather
from rwrl_data.store.layout import Layout
from rwrl_data.support.arrays import Array, ranges
from rwrl_data.support.fingerprint import fingerprint
from rwrl_data.support.threads import fork_safe_lock

_INDEX = np.dtype(np.int64)
_NOT_YET = np.iinfo(np.int64).max
_DIGESTED_STEPS, _DIGESTED_BYTES = 1024, 2**19


class Ring(RingIndex):
    """Knows each transition's row and episode. `RingWriter` writes the values.

    A lane's transition n is in row n modulo `lane_rows` of the lane, and the row after its newest
    one, its *head*, closes the newest episode. When the next episode begins there, that closing row
    moves out to the episode's *slot*, behind all lanes. So the ring never has to grow: slots for
    the worst case, one step an episode, are only address space until they are used.
    """

    _row_order: RowOrder | None

    def __init__(self, layout: Layout, capacity: int, lanes: int = 1) -> None:
        self.backend, self.layout, self.capacity = kernel.host, layout, capacity
        # The last lanes are the last to get their step, so the newest transitions favour them.
        self.capacities = capacity // lanes + (np.arange(lanes) >= lanes - capacity % lanes)
        super().__init__(lanes, int(self.capacities[-1]) + 1)
        self.added, self._cleared = np.zeros(lanes, np.int64), np.zeros(lanes, np.int64)
        self.heads = self.lane_starts.copy()
        self.newest_slots = np.zeros(lanes, np.int64)
        self._slots = [collections.deque[int]() for _ in range(lanes)]
        self._free_slots: list[int] = []
        self._infos: dict[int, dict[str, Any]] = {}  # By slot.
        self._used_slots = self.version = 0
        self._lone_steps: float = 0  # Unfinished episodes of one step that came in a row.
        self._reserve()

    @property
    def transition_counts(self) -> Array:
        return self.catalog(with_infos=False)[0].lengths

    def with_every_row(self, across_episodes: bool) -> RingRows:
        with self.lock:
            self._row_order = self._row_order or RowOrder(self.lanes, self.lane_rows)
            return RingRows(self, self._row_order, across_episodes)

    def catalog(self, with_infos: bool = True) -> tuple[Catalog, Array, Array]:
        """The episodes that are held, by lane and then by time; their lanes; their first keys."""
        slots = np.fromiter(itertools.chain(*self._slots), np.int64)
        lanes = np.repeat(np.arange(self.lanes), [len(own) for own in self._slots])
        table = self.episodes[slots]
        starts = np.maximum(table[:, START], self.oldest()[lanes])
        lengths = np.minimum(table[:, STOP], self.added[lanes]) - starts
        held = lengths > 0
        table, starts, lengths, lanes = (x[held] for x in (table, starts, lengths, lanes))
        infos: tuple[dict[str, Any], ...] = ({},) * len(table)
        if with_infos:
            infos = tuple(copy.deepcopy(self._infos.get(x, {})) for x in slots[held].tolist())
        first_steps = table[:, FIRST_STEP] + starts - table[:, START]
        endings, has_final = table[:, ENDING].astype(np.int8), np.ones(len(table), bool)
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
        episode = self.episodes[self.newest_slots[lane]]
        return int(episode[FIRST_STEP] + self.added[lane] - episode[START])

    def begin_episode(self, lane: int, first_step: int, interrupts: bool) -> None:
        """Frees the lane's head for a first observation. `interrupts`: the last one was open."""
        slots, added, ordinal = self._slots[lane], self.added.item(lane), 0
        episodes = self.episodes  # Python's integers are several times faster than NumPy's.
        if slots:
            ended, head = slots[-1], self.heads.item(lane)
            for slab in self.slabs:
                slab[self.ring_rows + ended] = slab[head]
            last_row = lane * self.lane_rows + (added - 1) % self.lane_rows
            self.successors[last_row] = self.ring_rows + ended
            is_lone = interrupts and added - episodes.item(ended, START) == 1
            self._lone_steps = self._lone_steps + 1 if is_lone else min(self._lone_steps, 0)
            episodes[ended, STOP], ordinal = added, episodes.item(ended, ORDINAL) + 1
        oldest = max(added - self.capacities.item(lane), self._cleared.item(lane))
        while slots and episodes.item(slots[0], STOP) <= oldest:
            self._infos.pop(slots[0], None)
            self._free_slots.append(slots.popleft())
        if not self._free_slots:
            self._free_slots.append(self._used_slots)
            self._used_slots += 1
        slot = self._free_slots.pop()
        slots.append(slot)
        episodes[slot] = added, _NOT_YET, first_step, UNFINISHED, ordinal
        self.newest_slots[lane] = slot

    def end_episodes(self, lanes: Array | int, endings: Array | int) -> None:
        self.episodes[self.newest_slots[lanes], ENDING] = endings

    def update_info(self, lane: int, items: Mapping[str, Any]) -> None:
        """Adds items to the info of the lane's newest episode."""
        if items:
            self._infos.setdefault(self.newest_slots.item(lane), {}).update(items)

    def append(self, lanes: Array, copies: Gather, arrays: Sequence[Array]) -> None:
        """Adds a transition at each lane's head. `copies` fill the old heads and the new ones."""
        self.version += 1
        self.backend.append(self._rings, lanes, copies, self.slabs, arrays)

    def append_queued(
        self, queues: Queues, copies: Gather, links: int, arrays: list[Array]
    ) -> tuple[list[int], list[int]]:
        """Adds many transitions to each lane's newest episode. See `Backend.append_queued`."""
        self.version += 1
        return self.backend.append_queued(self._rings, queues, copies, links, self.slabs, arrays)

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
        self.slot_of[rows[:-1]], self.successors[rows[:-1]] = self.newest_slots[lane], rows[1:]
        self.heads[lane], self.added[lane] = rows[-1], self.added[lane] + len(rows) - 1

    def __getstate__(self) -> dict[str, Any]:
        with self.lock:
            derived = "lock", "_counted", "_sums", "_row_order", "_rings"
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
        self.episodes = reserve((slots, len(EPISODE_COLUMNS)), _INDEX, 0)
        self.slot_of = np.zeros(self.ring_rows, np.int64)
        self.successors: Array = reserve((self.ring_rows + slots,), _INDEX, self.ring_rows)
        by_lane = self.added, self.heads, self.newest_slots
        self._rings = Rings(*by_lane, self.slot_of, self.successors, self.lane_rows)
        self._counted, self._sums, self._row_order = None, {}, None
        self.lock = fork_safe_lock()

    def _held_numbers(self) -> tuple[Array, Array]:
        return np.maximum(self.added - self.capacities, self._cleared), self.added.copy()

    def _rows_of(self, catalog: Catalog, first_keys: Array) -> Array:
        counts = catalog.lengths + 1
        steps = ranges(np.zeros_like(counts), counts)
        return self.positions(first_keys.repeat(counts)).rows_at(steps)
