"""Where the episodes of flat arrays end."""

from typing import NamedTuple

import numpy as np

from rwrl_data.store.catalog import TRUNCATED
from rwrl_data.support.arrays import Array, ranges


class Cuts(NamedTuple):
    """Each episode's last row, ascending, and its index in `ENDINGS`."""

    last_rows: Array
    endings: Array

    @classmethod
    def at(cls, rows: Array | list[int], ending: int) -> "Cuts":
        return cls(np.asarray(rows, np.int64), np.full(len(rows), ending, np.int8))

    @classmethod
    def merged(cls, *several: "Cuts") -> "Cuts":
        """Where they share a row, terminated goes before truncated, and that before unfinished."""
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
        """With a truncation wherever an episode reaches so many steps."""
        counts = self.row_counts(start)
        if time_limit is None or time_limit > counts.max():
            return self
        reached = counts // time_limit
        multiples = ranges(np.ones_like(reached), reached) * time_limit
        rows = np.repeat(self.last_rows - counts, reached) + multiples
        return Cuts.merged(self, Cuts.at(rows, TRUNCATED))
