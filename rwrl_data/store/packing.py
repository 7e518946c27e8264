"""Writing episodes into packed rows."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from rwrl_data.store import kernel
from rwrl_data.store.allocation import FreshPages, SlabMemory
from rwrl_data.store.catalog import Catalog, Entry, RawEpisode
from rwrl_data.store.fixed import EpisodeStore
from rwrl_data.store.gather import Gather, Output
from rwrl_data.store.layout import Closing, Layout
from rwrl_data.support.arrays import Array, blank
from rwrl_data.support.nests import Path

# Growing zero-fills, and so occupies, all that it adds.
_GROWTH = 1.2


class RowWriter:
    """Writes the leaves of a layout into slabs."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._paths = layout, [leaf.path for leaf in layout.leaves]
        self._copies = Gather((Output.of_leaf(layout, x, 0) for x in layout.leaves), layout.dtypes)

    def write(self, slabs: tuple[Array, ...], rows: Array, leaves: Mapping[Path, Array]) -> None:
        """A leaf with fewer values than there are `rows` goes into the first ones."""
        kernel.host.pack(self._copies, slabs, rows, [leaves[path] for path in self._paths])

    def close(
        self, slabs: Sequence[Array], last_rows: Array, closing_rows: Array, is_observed: Array
    ) -> None:
        """Fills closing rows, apart from the final observations that `is_observed` marks."""
        for leaf in self._layout.leaves:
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

    def append(self, leaves: Mapping[Path, Array], entry: Entry) -> None:
        """Adds an episode whose leaves fit the layout, and have the rows that `Episode` asks."""
        stop, memory = self.rows + entry.length + 1, self._memory
        if stop > memory.rows:
            memory.resize(max(stop, int(memory.rows * _GROWTH)))
        self._writer.write(memory.slabs, np.arange(self.rows, stop, dtype=np.int64), leaves)
        self._entries.append(entry)
        self.rows = stop

    def extend(self, episodes: Iterable[RawEpisode]) -> None:
        """`append` for each, with the help of a second core."""
        pages = FreshPages(self._memory.slabs, max(self.rows, self._touched_rows))
        with contextlib.closing(pages):
            for leaves, entry in episodes:
                pages.wait_for(self.rows + entry.length + 1)
                self.append(leaves, entry)
                del leaves  # The next episode can then have this memory, which is in the cache.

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
        self.rows, self._entries = 0, []
        self.extend(episodes)
        return self._store(numbers)

    def _store(self, numbers: Array | None) -> EpisodeStore:
        slabs, catalog = self._memory.lend(self.rows), Catalog.of(self._entries)
        closing_rows = catalog.row_offsets[1:] - 1
        self._writer.close(slabs, closing_rows - 1, closing_rows, catalog.has_final_observation)
        return EpisodeStore(self.layout, slabs, catalog, numbers=numbers)
