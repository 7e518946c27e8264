"""Writing episodes into packed rows."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rwrl_data.files.frames.frames import Frames
from rwrl_data.store import kernel
from rwrl_data.store.allocation import FreshPages, SlabMemory
from rwrl_data.store.catalog import Catalog, Entry, RawEpisode
from rwrl_data.store.fixed import EpisodeStore
from rwrl_data.store.gather import Gather, Output
from rwrl_data.store.layout import Closing, Layout
from rwrl_data.support.arrays import Array, blank, ranges
from rwrl_data.support.nests import Path

# Growing zero-fills, and so occupies, all that it adds.
_GROWTH = 1.2


class RowWriter:
    """Writes the leaves of a layout into slabs."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._paths = layout, [leaf.path for leaf in layout.packed]
        self._copies = Gather((Output.of_leaf(layout, x, 0) for x in layout.packed), layout.dtypes)

    def write(self, slabs: tuple[Array, ...], rows: Array, leaves: Mapping[Path, Array]) -> None:
        """A leaf with fewer values than there are `rows` goes into the first ones."""
        kernel.host.pack(self._copies, slabs, (rows,), [leaves[path] for path in self._paths])

    def close(
        self, slabs: Sequence[Array], last_rows: Array, closing_rows: Array, is_observed: Array
    ) -> None:
        """Fills closing rows, apart from the final observations that `is_observed` marks."""
        for leaf in self._layout.packed:
            rows = self._layout.view(slabs, leaf)
            if leaf.closing is Closing.BLANK:
                rows[closing_rows] = blank(leaf.dtype)
            elif leaf.closing is Closing.REPEATED:
                rows[closing_rows] = rows[last_rows]
            elif not is_observed.all():
                rows[closing_rows[~is_observed]] = rows[last_rows[~is_observed]]


class Packer:
    """Appends episodes to slabs that grow in place, so that the data is held only once."""

    def __init__(self, layout: Layout, expected_rows: int = 0) -> None:
        self.layout, self._writer = layout, RowWriter(layout)
        self._memory = SlabMemory(layout, expected_rows)
        self.rows = self._touched_rows = 0
        self._entries: list[Entry] = []
        self._frames: dict[Path, list[Frames]] = {path: [] for path in layout.encoded}
        self._pages: FreshPages | None = None

    def append(self, leaves: Mapping[Path, Any], entry: Entry) -> None:
        """Adds an episode whose leaves fit the layout, and have the rows that `Episode` asks."""
        start = self._make_room([entry])
        for path, column in self._frames.items():
            column.append(leaves[path])
        self._writer.write(self._memory.slabs, np.arange(start, self.rows, dtype=np.int64), leaves)

    def append_steps(
        self, steps: Mapping[Path, Array], entries: Sequence[Entry], finals: Mapping[Path, Array]
    ) -> None:
        """Adds episodes from arrays with a row for each of their steps.

        `finals` has a row for each episode: its final observation, if the entries say it has one.
        """
        start, lengths = self._make_room(entries), np.array([entry.length for entry in entries])
        closing_rows = start + np.cumsum(lengths + 1) - 1
        self._writer.write(self._memory.slabs, ranges(closing_rows - lengths, lengths), steps)
        for path, values in finals.items():
            self.layout.view(self._memory.slabs, *self.layout.under(*path))[closing_rows] = values

    def append_rows(self, rows: Mapping[Path, Array], entries: Sequence[Entry]) -> None:
        """Adds episodes from arrays that have, after each one's steps, its closing row.

        Of that row only the observations count, so another leaf may lack the very last one.
        """
        start = self._make_room(entries)
        self._writer.write(self._memory.slabs, np.arange(start, self.rows, dtype=np.int64), rows)

    def extend(self, episodes: Iterable[RawEpisode]) -> None:
        """`append` for each, with the help of a second core."""
        with self.touching_ahead():
            for leaves, entry in episodes:
                self.append(leaves, entry)
                del leaves  # The next episode can then have this memory, which is in the cache.

    @contextlib.contextmanager
    def touching_ahead(self) -> Iterator[None]:
        """Meanwhile a second core takes the page faults of the rows that were expected."""
        self._pages = FreshPages(self._memory.slabs, max(self.rows, self._touched_rows))
        try:
            yield
        finally:
            self._pages.close()
            self._pages = None

    def finish(self) -> EpisodeStore:
        """Hands over the episodes. The packer is not to be used again."""
        self._memory.resize(self.rows)
        return self._store(None)

    def refill(self, episodes: Iterable[RawEpisode], numbers: Array) -> EpisodeStore:
        """Packs these episodes, which have these numbers in their dataset, in place of the last.

        Memory that is used again takes no page faults, but it is only if no one still reads it.
        """
        self._touched_rows = max(self._touched_rows, self.rows)
        if self._memory.is_lent():
            self._memory, self._touched_rows = SlabMemory(self.layout, self._memory.rows), 0
        self.rows, self._entries, self._frames = 0, [], {path: [] for path in self._frames}
        self.extend(episodes)
        return self._store(numbers)

    def _make_room(self, entries: Sequence[Entry]) -> int:
        """Reserves rows for these episodes, and returns the first."""
        start, memory = self.rows, self._memory
        stop = start + len(entries) + sum([entry.length for entry in entries])
        if self._pages:
            self._pages.wait_for(stop)
        if stop > memory.rows:
            memory.resize(max(stop, int(memory.rows * _GROWTH)))
        self._entries += entries
        self.rows = stop
        return start

    def _store(self, numbers: Array | None) -> EpisodeStore:
        slabs, catalog = self._memory.lend(self.rows), Catalog.of(self._entries, self._frames)
        closing_rows = catalog.row_offsets[1:] - 1
        self._writer.close(slabs, closing_rows - 1, closing_rows, catalog.has_final_observation)
        return EpisodeStore(self.layout, slabs, catalog, numbers=numbers)
