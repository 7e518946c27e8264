"""Sums to go on a ring, whose open episodes change them with every step."""

import numpy as np

from rwrl_data.store.backend import Columns
from rwrl_data.store.sum_tree import sum_tree
from rwrl_data.support.arrays import Array, ranges

_ROWS_AT_ONCE = 2**13


class LaneSums:
    """A sum tree for each column of a leaf, so that no draw walks to its episode's end."""

    def __init__(self, lanes: int, lane_rows: int, width: int, gamma: float) -> None:
        self._trees = [sum_tree(lanes * lane_rows, gamma) for _ in range(width)]
        self._lane_rows, self._gamma = lane_rows, gamma
        self._summed = np.zeros(lanes, np.int64)  # Each lane's transitions that the trees have.

    def catch_up(self, values: Columns, oldest: Array, added: Array) -> None:
        """Takes in the values of the transitions that have come since the last call."""
        slab, start, _ = values
        while len(lanes := np.flatnonzero(self._summed < added)):
            firsts = np.maximum(self._summed, oldest)[lanes]
            counts = np.minimum(added[lanes] - firsts, _ROWS_AT_ONCE // len(lanes) + 1)
            rows = ranges(firsts, counts) % self._lane_rows + lanes.repeat(counts) * self._lane_rows
            for column, tree in enumerate(self._trees, start):
                tree.set(rows, slab[rows, column].astype(np.float64))
            self._summed[lanes] = firsts + counts

    def to_go(self, rows: Array, counts: Array) -> Array:
        """The discounted sums of so many values from each row on: float32 [..., columns]."""
        gamma, lane_starts = self._gamma, rows - rows % self._lane_rows
        if gamma == 0:  # 0·NaN would be NaN.
            counts = np.minimum(counts, 1)
        unwrapped = np.minimum(counts, lane_starts + self._lane_rows - rows)
        wraps, found = unwrapped < counts, np.empty((*rows.shape, len(self._trees)), np.float32)
        for column, tree in enumerate(self._trees):
            sums = tree.sums(rows, rows + unwrapped)
            if wraps.any():
                starts, before = lane_starts[wraps], unwrapped[wraps]
                sums[wraps] += gamma**before * tree.sums(starts, starts + counts[wraps] - before)
            found[..., column] = sums
        return found
