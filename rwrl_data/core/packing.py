"""Writing episodes into packed rows."""

from collections.abc import Mapping

import numpy as np

from rwrl_data.core.arrays import Array, blank
from rwrl_data.core.catalog import Catalog, Entry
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
        self._plan = [(leaf, *layout.columns[leaf.path]) for leaf in layout.leaves]

    def append(self, leaves: Mapping[Path, Array], entry: Entry) -> None:
        """Adds an episode whose leaves fit the layout, and have the rows that `Episode` asks."""
        first, last = self.rows, self.rows + entry.length
        if last >= len(self._blocks[0]):
            self._resize(max(last + 1, int(len(self._blocks[0]) * _GROWTH)))
        for leaf, block, start, stop in self._plan:
            values, rows = leaves[leaf.path], self._blocks[block]
            count = len(values)
            _copy_rows(values.reshape(count, leaf.width), rows[first : first + count, start:stop])
            if count == entry.length:
                repeats = leaf.per_observation or leaf.path[0] == "action"
                rows[last, start:stop] = rows[last - 1, start:stop] if repeats else blank(leaf.dtype)
        self._entries.append(entry)
        self.rows = last + 1

    def finish(self) -> tuple[Layout, list[Array], Catalog]:
        """Hands over what `Episodes` is made of. The packer is not to be used again."""
        self._resize(self.rows)
        return self.layout, self._blocks, Catalog.of(self._entries)

    def _resize(self, rows: int) -> None:
        for block in self._blocks:
            block.resize((rows, block.shape[1]), refcheck=False)


def _copy_rows(values: Array, target: Array) -> None:
    if values.shape[1] > 1 and values.flags.c_contiguous and not values.dtype.hasobject:
        # As one opaque item a row, NumPy runs one loop instead of one for each row.
        item = np.dtype((np.void, values.shape[1] * values.itemsize))
        values, target = values.view(item), target.view(item)
    target[...] = values
