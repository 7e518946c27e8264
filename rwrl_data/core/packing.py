"""Writing episodes into packed rows."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from rwrl_data.core.arrays import Array, blank
from rwrl_data.core.catalog import Catalog, Entry
from rwrl_data.core.episode import Episode
from rwrl_data.core.layout import Layout
from rwrl_data.core.nests import Path

# Growing zero-fills, and so occupies, all that it adds.
_GROWTH = 1.2


class Packer:
    """Appends episodes to blocks that grow in place, so that the data is held only once."""

    def __init__(self, layout: Layout, expected_rows: int = 0) -> None:
        self.layout = layout
        self.rows = 0
        self._blocks = layout.allocate(expected_rows)
        self._entries: list[Entry] = []
        self._plans = [_Plan.of(layout, block) for block in range(len(self._blocks))]

    def append(self, leaves: Mapping[Path, Array], entry: Entry) -> None:
        """Adds an episode whose leaves fit the layout, and have the rows that `Episode` asks."""
        steps = entry.length
        first, last = self.rows, self.rows + steps
        if last >= len(self._blocks[0]):
            self._resize(max(last + 1, int(len(self._blocks[0]) * _GROWTH)))
        for block, plan in zip(self._blocks, self._plans, strict=True):
            parts = [_as_matrix(leaves[path]) for path in plan.paths]
            np.concatenate([part[:steps] for part in parts], axis=1, out=block[first:last])
            np.concatenate([part[-1] for part in parts], out=block[last])
            block[last, plan.blank_columns] = blank(block.dtype)
        self._entries.append(entry)
        self.rows = last + 1

    def finish(self) -> tuple[Layout, list[Array], Catalog]:
        """Hands over what `Episodes` is made of. The packer is not to be used again."""
        self._resize(self.rows)
        return self.layout, self._blocks, Catalog.of(self._entries)

    def _resize(self, rows: int) -> None:
        for block in self._blocks:
            block.resize((rows, block.shape[1]), refcheck=False)


def packed(episodes: Iterable[Episode]) -> tuple[Layout, list[Array], Catalog]:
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


class _Plan(NamedTuple):
    """A block's leaves, and the columns that an episode's closing row leaves blank."""

    paths: list[Path]
    blank_columns: Array

    @classmethod
    def of(cls, layout: Layout, block: int) -> "_Plan":
        leaves = [leaf for leaf in layout.leaves if layout.columns[leaf.path].block == block]
        kept = [leaf.per_observation or leaf.path[0] == "action" for leaf in leaves]
        blanks = np.flatnonzero(~np.repeat(kept, [leaf.width for leaf in leaves]))
        return cls([leaf.path for leaf in leaves], blanks)


def _as_matrix(rows: Array) -> Array:
    return rows if rows.ndim == 2 else rows.reshape(len(rows), rows[0:1].size)
