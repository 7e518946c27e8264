"""Reading leaves at scattered rows."""

import collections
from collections.abc import Callable, Sequence

import numpy as np

from rwrl_data.core import nests
from rwrl_data.core.arrays import Array
from rwrl_data.core.layout import Column, Layout, Leaf
from rwrl_data.core.nests import Nest
from rwrl_data.views.fields import Stored

Take = Callable[[Array], Array]


class Cuts(dict[Column, Take]):
    """For columns of the blocks, the quickest function from rows to a new matrix."""

    def __init__(self, blocks: Sequence[Array]) -> None:
        self.blocks, self.num_rows = blocks, len(blocks[0])

    def __missing__(self, column: Column) -> Take:
        take = self[column] = _taker(self.blocks[column.block], column.start, column.stop)
        return take


def _taker(table: Array, start: int, stop: int) -> Take:
    part, width = table[:, start:stop], stop - start
    if width == table.shape[1]:
        return lambda rows: table.take(rows, axis=0)
    if width == 0 or table.dtype.hasobject:
        return lambda rows: table[rows, start:stop]
    if width == 1:
        values = part[:, 0]
        return lambda rows: values[rows].reshape(-1, 1)
    # NumPy gathers opaque items on its fastest loop, with one memcpy a row.
    items, vector = part.view(f"V{width * part.itemsize}")[:, 0], np.dtype((part.dtype, (width,)))
    return lambda rows: items[rows].view(vector)


class Rows:
    """Chosen rows of all blocks. As in NumPy, a row may be counted from the end."""

    def __init__(self, cuts: Cuts, rows: Array) -> None:
        self._cuts, self._rows = cuts, rows
        self._gathered: dict[int, Array] = {}

    def gather(self, block: int) -> None:
        """Copies a block's rows, so that many narrow cuts find them side by side in the cache."""
        if block not in self._gathered:
            self._gathered[block] = self._cuts.blocks[block].take(self._rows, axis=0)

    def cut(self, column: Column) -> Array:
        """A new matrix of these columns."""
        if column.block in self._gathered:
            return self._gathered[column.block][:, column.start : column.stop].copy()
        return self._cuts[column](self._rows)

    def scalars(self, column: Column) -> Array:
        """A new vector of one column."""
        table = self._gathered.get(column.block)
        if table is not None:
            return table[:, column.start].copy()
        found: Array = self._cuts.blocks[column.block][:, column.start][self._rows]
        return found


Reader = Callable[[Rows], Nest]

_MOST_DIRECT_CUTS = 2


def leaf_reader(layout: Layout, leaf: Leaf) -> Reader:
    column, shape = layout.columns[leaf.path], leaf.shape
    if not shape:
        return lambda rows: rows.scalars(column)
    if len(shape) == 1:
        return lambda rows: rows.cut(column)
    return lambda rows: (matrix := rows.cut(column)).reshape(len(matrix), *shape)


def nest_reader(layout: Layout, stored: Stored) -> Reader:
    leaves = ((leaf.path[stored.depth :], leaf_reader(layout, leaf)) for leaf in stored.leaves)
    columns = [layout.columns[leaf.path] for leaf in stored.leaves]
    return _gathering(columns, _joined(nests.unflatten(leaves)))


def flat_reader(layout: Layout, stored: Stored) -> Reader:
    """Joins the leaves into one float32 vector, copying neighbours in one go."""
    runs: list[Column] = []
    for leaf in stored.leaves:
        column = layout.columns[leaf.path]
        if runs and (runs[-1].block, runs[-1].stop) == (column.block, column.start):
            column = column._replace(start=runs.pop().start)
        runs.append(column)

    def read(rows: Rows) -> Array:
        if len(runs) == 1:
            return rows.cut(runs[0]).astype(np.float32, copy=False)
        return np.concatenate([rows.cut(run) for run in runs], axis=1, dtype=np.float32)

    return _gathering(runs, read)


def _gathering(columns: Sequence[Column], read: Reader) -> Reader:
    cuts = collections.Counter(column.block for column in columns)
    crowded = [block for block, count in cuts.items() if count > _MOST_DIRECT_CUTS]

    def gather_and_read(rows: Rows) -> Nest:
        for block in crowded:
            rows.gather(block)
        return read(rows)

    return gather_and_read if crowded else read


def _joined(readers: Nest) -> Reader:
    if not isinstance(readers, dict):
        return readers  # type: ignore[no-any-return]
    children = [(key, _joined(child)) for key, child in readers.items()]
    return lambda rows: {key: read(rows) for key, read in children}
