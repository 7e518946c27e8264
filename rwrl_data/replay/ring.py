"""The newest transitions of one stream, on a ring of packed rows."""

import itertools

import numpy as np

from rwrl_data.core.arrays import Array, offsets, ranges
from rwrl_data.core.catalog import UNFINISHED, Catalog
from rwrl_data.core.episodes import Episodes
from rwrl_data.core.fingerprint import fingerprint
from rwrl_data.core.layout import REWARD, Layout
from rwrl_data.core.returns import discounted_sums
from rwrl_data.core.source import Places, Source

_EPISODE = np.dtype([("start", "i8"), ("stop", "i8"), ("first_step", "i8"), ("ending", "i1")])
_MOVED_ROWS = 256


class Ring(Source):
    """Keeps the books: which row and episode each transition has. It writes no values.

    Transitions and episodes are numbered from the stream's start. Each episode takes one row more
    than it has transitions, so beyond `capacity` the ring has spare rows, and gains more on demand.
    """

    is_fixed = False

    def __init__(self, layout: Layout, capacity: int) -> None:
        self.layout, self.capacity, self.version = layout, capacity, 0
        self._table = np.zeros(2 + capacity // 200, _EPISODE)
        self.blocks = layout.allocate(capacity + len(self._table))
        self._row_of, self._episode_of = np.zeros(capacity, np.intp), np.zeros(capacity, np.intp)
        self._forget()

    @property
    def num_transitions(self) -> int:
        return self._added - self._oldest

    @property
    def transition_counts(self) -> Array:
        return self._catalog().lengths

    def rows_of(self, transitions: Array) -> Array:
        return self._row_of.take(transitions + (self._oldest % self.capacity - self.capacity))

    def places_of(self, transitions: Array) -> Places:
        numbers = transitions + self._oldest
        episodes = self._episode_of[numbers % self.capacity]
        table = self._episodes(episodes)
        return Places(
            episode_index=episodes - self._first_episode(),
            timestep=table["first_step"] + numbers - table["start"],
            transitions_before=numbers - np.maximum(table["start"], self._oldest),
            transitions_left=table["stop"] - numbers,
            episode_ended=table["ending"] != UNFINISHED,
        )

    def returns_to_go(self, transitions: Array, gamma: float) -> Array:
        places = self.places_of(transitions)
        # Each episode that is drawn from is summed once, from its earliest draw on.
        stops = transitions + places.transitions_left
        ends, group = np.unique(stops, return_inverse=True)
        counts = np.zeros(len(ends), np.int64)
        np.maximum.at(counts, group, places.transitions_left)
        rows, bounds = self.rows_of(ranges(ends - counts, counts)), offsets(counts)
        is_last = np.zeros(len(rows), bool)
        is_last[bounds[1:] - 1] = True
        rewards = self.layout.view(self.blocks, *self.layout.under(*REWARD))[rows]
        sums = discounted_sums(rewards, is_last, gamma)
        return sums.take(bounds[1:][group] - places.transitions_left).astype(np.float32)

    @property
    def fingerprint(self) -> str:
        catalog, size = self._catalog(), len(self.blocks[0])
        first = self.rows_of(np.zeros(1, np.intp))[0]
        rows = (first + np.arange(catalog.row_offsets[-1])) % size
        parts = np.array_split(rows, 1 + len(rows) * self.layout.row_bytes // 2**24)
        values = (block.take(part, axis=0) for block in self.blocks for part in parts)
        columns = (catalog.lengths, catalog.endings, catalog.first_steps)
        return fingerprint([x.name for x in self.layout.leaves], itertools.chain(columns, values))

    def _copy(self, transition: int, catalog: Catalog) -> Episodes:
        """The episodes of `catalog`, which start at this transition."""
        first = self.rows_of(np.array([transition]))[0] if len(catalog) else 0
        rows = (first + np.arange(catalog.row_offsets[-1])) % len(self.blocks[0])
        return Episodes(self.layout, [block.take(rows, axis=0) for block in self.blocks], catalog)

    def _catalog(self) -> Catalog:
        table = self._episodes(np.arange(self._first_episode(), self._episode + 1))
        starts = np.maximum(table["start"], self._oldest)
        first_steps = table["first_step"] + starts - table["start"]
        has_final = np.ones(len(table), bool)
        return Catalog(
            table["stop"] - starts, table["ending"], first_steps, has_final, ({},) * len(table)
        )

    def _forget(self) -> None:
        self._oldest = self._added = 0
        self._episode = self._closing_row = -1
        self._is_open = False  # Whether the newest episode may go on.
        self.version += 1

    def _next_step(self) -> int:
        """The number that the open episode's next step would have."""
        entry = self._table[self._episode % len(self._table)]
        return int(entry["first_step"] + self._added - entry["start"])

    def _begin_episode(self, first_step: int) -> None:
        if self._episode + 1 - self._first_episode() >= len(self._table):
            self._grow()
        self._table["stop"][self._episode % len(self._table)] = self._added
        self._episode += 1
        self._table[self._episode % len(self._table)] = self._added, 0, first_step, UNFINISHED
        self._closing_row = (self._closing_row + 1) % len(self.blocks[0])
        self._is_open = True

    def _end_episode(self, ending: int) -> None:
        self._table["ending"][self._episode % len(self._table)] = ending
        self._is_open = ending == UNFINISHED

    def _advance(self, count: int) -> None:
        """Books `count` transitions, at most `capacity`, that start at the closing row."""
        size = len(self.blocks[0])
        steps = 0 if count == 1 else np.arange(count)
        slots = (self._added + steps) % self.capacity
        self._row_of[slots] = (self._closing_row + steps) % size
        self._episode_of[slots] = self._episode
        self._closing_row = (self._closing_row + count) % size
        self._added += count
        if self._added > self.capacity:
            self._oldest = self._added - self.capacity
        self.version += 1

    def _first_episode(self) -> int:
        return int(self._episode_of[self._oldest % self.capacity]) if self._added else 0

    def _episodes(self, numbers: Array) -> Array:
        table: Array = self._table.take(numbers % len(self._table))
        table["stop"][numbers == self._episode] = self._added
        return table

    def _grow(self) -> None:
        """Opens a gap before the oldest row, in place: a second copy of images might not fit."""
        numbers = np.arange(self._first_episode(), self._episode + 1)
        gap, size = 1 + len(self._table) // 4, len(self.blocks[0])
        table = np.zeros(len(self._table) + gap, _EPISODE)
        table[numbers % len(table)] = self._table[numbers % len(self._table)]
        self._table = table
        oldest_row = int(self._row_of[self._oldest % self.capacity])
        wraps = oldest_row > self._closing_row
        for block in self.blocks:
            block.resize((size + gap, block.shape[1]), refcheck=False)
            for stop in range(size, oldest_row, -_MOVED_ROWS) if wraps else ():
                start = max(stop - _MOVED_ROWS, oldest_row)
                block[start + gap : stop + gap] = block[start:stop]
        if wraps:
            self._row_of[self._row_of >= oldest_row] += gap
