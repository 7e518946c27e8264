"""Arrays that hold a 0 or a 1 for each row, and the episodes' ends that follow from them."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from rwrl_data.core.objectives import is_vector_reward
from rwrl_data.files.container import StoredArray
from rwrl_data.store.catalog import TRUNCATED
from rwrl_data.support.arrays import Array, ranges
from rwrl_data.support.errors import DataError

_ROWS_AT_ONCE = 2**18


def scan(array: StoredArray) -> Iterator[tuple[int, Array]]:
    """An array of flags or rewards, in pieces, each with its first row."""
    for start in range(0, array.shape[0], _ROWS_AT_ONCE):
        rows = array[start : min(start + _ROWS_AT_ONCE, array.shape[0])]
        yield start, rows if is_vector_reward(array.shape) else rows.reshape(-1)


def first_values(array: StoredArray) -> Array | None:
    """The first values, enough to tell the array's kind. None unless it has one number a row."""
    is_plain = array.shape and array.shape[1:] in ((), (1,)) and array.dtype.kind in "biuf"
    return next((values for _, values in scan(array)), None) if is_plain else None


def flagged_rows(
    array: StoredArray, key: str, place: str, fault: Callable[[DataError], None], value: bool = True
) -> Array:
    """The rows whose flag has this value. Any other number is a fault, and then counts as set."""
    found = [np.zeros(0, np.int64)]
    for start, values in scan(array):
        is_set = values != 0
        set_rows = np.flatnonzero(is_set)
        for row in set_rows[values[set_rows] != 1].tolist():
            error = DataError(f"{place}, row {start + row}: {key!r} is {values[row]}, not 0 or 1.")
            error.records_lost = 0
            fault(error)
        found.append(start + (set_rows if value else np.flatnonzero(~is_set)))
    return np.concatenate(found)


class Cuts(NamedTuple):
    """Each episode's last row, ascending, and its index in `ENDINGS`."""

    last_rows: Array
    endings: Array

    @classmethod
    def at(cls, rows: Array | list[int], ending: int) -> "Cuts":
        return cls(np.asarray(rows, np.int64), np.full(len(rows), ending, np.int8))

    @classmethod
    def merged(cls, *several: "Cuts") -> "Cuts":
        """All the cuts in one. In a shared row, terminated outranks truncated, then unfinished."""
        rows, endings = (np.concatenate(column) for column in zip(*several, strict=True))
        order = np.lexsort((endings, rows))
        return cls(rows, endings).take(order[np.diff(rows[order], prepend=-1) != 0])

    def take(self, which: Array | slice) -> "Cuts":
        return Cuts(self.last_rows[which], self.endings[which])

    def within(self, start: int, stop: int) -> "Cuts":
        return self.take(slice(*np.searchsorted(self.last_rows, [start, stop])))

    def row_counts(self, start: int = 0) -> Array:
        """Each episode's number of rows, if the first begins at row `start`."""
        return np.diff(self.last_rows, prepend=start - 1)

    def limited(self, time_limit: int | None, start: int = 0) -> "Cuts":
        """The cuts, plus a truncation wherever an episode reaches `time_limit` steps."""
        counts = self.row_counts(start)
        if time_limit is None or time_limit > counts.max():
            return self
        reached = counts // time_limit
        multiples = ranges(np.ones_like(reached), reached) * time_limit
        rows = np.repeat(self.last_rows - counts, reached) + multiples
        return Cuts.merged(self, Cuts.at(rows, TRUNCATED))
