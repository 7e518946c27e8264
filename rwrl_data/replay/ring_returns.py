"""Returns to go on a ring, whose open episodes change them with every step."""

import numpy as np

from rwrl_data.store.sum_tree import sum_tree
from rwrl_data.support.arrays import Array, ranges

_ROWS_AT_ONCE = 2**13


class RewardSums:
    """A sum tree of the lanes' rewards, so that no draw walks to its episode's end."""

    def __init__(self, lanes: int, lane_rows: int, gamma: float) -> None:
        self._tree, self._lane_rows = sum_tree(lanes * lane_rows, gamma), lane_rows
        self._summed = np.zeros(lanes, np.int64)  # Each lane's transitions that the tree has.

    def catch_up(self, rewards: Array, oldest: Array, added: Array) -> None:
        """Takes in the rewards, by row, of the transitions that have come since the last call."""
        while len(lanes := np.flatnonzero(self._summed < added)):
            firsts = np.maximum(self._summed, oldest)[lanes]
            counts = np.minimum(added[lanes] - firsts, _ROWS_AT_ONCE // len(lanes) + 1)
            rows = ranges(firsts, counts) % self._lane_rows + lanes.repeat(counts) * self._lane_rows
            self._tree.set(rows, rewards[rows].astype(np.float64))
            self._summed[lanes] = firsts + counts

    def returns(self, rows: Array, counts: Array) -> Array:
        """The discounted sums of so many rewards from each row on, as float32."""
        gamma, lane_starts = self._tree.gamma, rows - rows % self._lane_rows
        if gamma == 0:  # 0·NaN would be NaN.
            counts = np.minimum(counts, 1)
        unwrapped = np.minimum(counts, lane_starts + self._lane_rows - rows)
        sums = self._tree.sums(rows, rows + unwrapped)
        if (wraps := unwrapped < counts).any():
            starts, before = lane_starts[wraps], unwrapped[wraps]
            sums[wraps] += gamma**before * self._tree.sums(starts, starts + counts[wraps] - before)
        return sums.astype(np.float32)
