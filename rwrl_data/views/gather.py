"""Reading leaves at scattered rows: one gather a block, then cheap cuts within the cache."""

from collections.abc import Callable, Sequence

import numpy as np

from rwrl_data.core import nests
from rwrl_data.core.arrays import Array
from rwrl_data.core.layout import Column, Layout, Leaf
from rwrl_data.core.nests import Nest
from rwrl_data.views.fields import Stored


class Rows(dict[int, Array]):
    """Chosen rows of each block, gathered when the block is first asked for."""

    def __init__(self, blocks: Sequence[Array], rows: Array) -> None:
        self._blocks = blocks
        self._rows = rows

    def __missing__(self, block: int) -> Array:
        taken = self[block] = self._blocks[block].take(self._rows, axis=0, mode="wrap")
        return taken


Reader = Callable[[Rows], Nest]


def leaf_reader(layout: Layout, leaf: Leaf) -> Reader:
    block, start, stop = layout.columns[leaf.path]
    shape = leaf.shape

    def read(rows: Rows) -> Array:
        taken = rows[block]
        return np.ascontiguousarray(taken[:, start:stop]).reshape(len(taken), *shape)

    return read


def nest_reader(layout: Layout, stored: Stored) -> Reader:
    leaves = ((leaf.path[stored.depth :], leaf_reader(layout, leaf)) for leaf in stored.leaves)
    return _joined(nests.unflatten(leaves))


def flat_reader(layout: Layout, stored: Stored) -> Reader:
    """Joins the leaves into one float32 vector, copying neighbours in one go."""
    runs: list[Column] = []
    for leaf in stored.leaves:
        column = layout.columns[leaf.path]
        if runs and (runs[-1].block, runs[-1].stop) == (column.block, column.start):
            column = column._replace(start=runs.pop().start)
        runs.append(column)

    def read(rows: Rows) -> Array:
        parts = [rows[block][:, start:stop] for block, start, stop in runs]
        if len(parts) == 1:
            return np.ascontiguousarray(parts[0], np.float32)
        return np.concatenate(parts, axis=1, dtype=np.float32)

    return read


def _joined(readers: Nest) -> Reader:
    if not isinstance(readers, dict):
        return readers  # type: ignore[no-any-return]
    children = [(key, _joined(child)) for key, child in readers.items()]
    return lambda rows: {key: read(rows) for key, read in children}
