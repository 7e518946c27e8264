"""Writing episodes into packed rows."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np

from rwrl_data.core.arrays import Array, blank
from rwrl_data.core.catalog import Catalog, Entry
from rwrl_data.core.episode import Episode
from rwrl_data.core.fresh_pages import FreshPages
from rwrl_data.core.layout import Layout
from rwrl_data.core.nests import Path

RawEpisode: TypeAlias = tuple[Mapping[Path, Array], Entry]
Packed: TypeAlias = tuple[Layout, list[Array], Catalog]

# Growing zero-fills, and so occupies, all that it adds.
_GROWTH = 1.2


class Packer:
    """Appends episodes to blocks that grow in place, so that the data is held only once."""

    def __init__(self, layout: Layout, expected_rows: int = 0) -> None:
        self.layout = layout
        self.rows = self._used_rows = 0
        self._blocks = layout.allocate(expected_rows)
        self._entries: list[Entry] = []
        self._writers = [_Writer(layout, block) for block in range(len(self._blocks))]

    def append(self, leaves: Mapping[Path, Array], entry: Entry) -> None:
        """Adds an episode whose leaves fit the layout, and have the rows that `Episode` asks."""
        stop = self.rows + entry.length + 1
        if stop > len(self._blocks[0]):
            self._resize(max(stop, int(len(self._blocks[0]) * _GROWTH)))
        for block, writer in zip(self._blocks, self._writers, strict=True):
            writer.write(leaves, block[self.rows : stop])
        self._entries.append(entry)
        self.rows = stop

    def extend(self, episodes: Iterable[RawEpisode]) -> None:
        """`append` for each, with the help of a second core."""
        with contextlib.closing(FreshPages(self._blocks, max(self.rows, self._used_rows))) as pages:
            for leaves, entry in episodes:
                pages.wait_for(self.rows + entry.length + 1)
                self.append(leaves, entry)
                del leaves  # The next episode can then have this memory, which is in the cache.

    def finish(self) -> Packed:
        """Hands over what `Episodes` is made of. The packer is not to be used again."""
        self._resize(self.rows)
        return self.layout, self._blocks, Catalog.of(self._entries)

    def refill(self, episodes: Iterable[RawEpisode]) -> Packed:
        """Packs these in place of what it held, and lends them until the next `refill`.

        Memory that is used again takes no page faults.
        """
        self._used_rows, self.rows, self._entries = max(self._used_rows, self.rows), 0, []
        self.extend(episodes)
        return self.layout, [x[: self.rows] for x in self._blocks], Catalog.of(self._entries)

    def _resize(self, rows: int) -> None:
        for block in self._blocks:
            block.resize((rows, block.shape[1]), refcheck=False)


def packed(episodes: Iterable[Episode]) -> Packed:
    """What `Episodes` is made of. Each episode must have the first one's spec."""
    packer = None
    for number, episode in enumerate(episodes):
        if not isinstance(episode, Episode):
            raise TypeError(f"Item {number} is a {type(episode).__name__}, not an rd.Episode.")
        packer = packer or Packer(episode.layout())
        if difference := packer.layout.difference(episode.layout()):
            raise ValueError(f"Episode {number} differs from episode 0: {difference}.")
        packer.append(episode.leaves(), Entry.of(episode))
    if packer is None:
        raise ValueError("At least one episode is needed, to give the spec.")
    return packer.finish()


class _Writer:
    """Puts the leaves of one block side by side."""

    def __init__(self, layout: Layout, block: int) -> None:
        leaves = [leaf for leaf in layout.leaves if layout.columns[leaf.path].block == block]
        self._paths = [leaf.path for leaf in leaves]
        self._blank_at_close = [
            slice(*layout.columns[leaf.path][1:])
            for leaf in leaves
            if not leaf.per_observation and leaf.path[0] != "action"
        ]

    def write(self, leaves: Mapping[Path, Array], rows: Array) -> None:
        """Fills an episode's rows, the closing one too."""
        parts, steps = [_as_matrix(leaves[path]) for path in self._paths], len(rows) - 1
        np.concatenate([part[:steps] for part in parts], axis=1, out=rows[:steps])
        closing = rows[steps]
        np.concatenate([part[-1] for part in parts], out=closing)
        for columns in self._blank_at_close:
            closing[columns] = blank(rows.dtype)


def _as_matrix(rows: Array) -> Array:
    return rows if rows.ndim == 2 else rows.reshape(len(rows), rows[0:1].size)
