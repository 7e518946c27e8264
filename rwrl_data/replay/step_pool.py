"""Rows for steps that come one at a time and leave in any order."""

from collections.abc import Mapping, Sequence

import numpy as np

from rwrl_data.support.arrays import Array
from rwrl_data.support.nests import Path


class StepPool:
    """Columns that grow when no row is free."""

    def __init__(self, expected_steps: int) -> None:
        self.columns: dict[Path, Array] = {}
        self._room, self._used = expected_steps, 0
        self._freed: list[int] = []

    def put(self, values: Mapping[Path, Array], count: int) -> list[int]:
        """Copies so many steps, and gives their rows."""
        rows = [self._freed.pop() for _ in range(min(count, len(self._freed)))]
        used = self._used + count - len(rows)
        if not self.columns or used > self._room:
            room = self._room if used <= self._room else 2 * used
            grown = {path: np.empty((room, *x.shape[1:]), x.dtype) for path, x in values.items()}
            for path, held in self.columns.items():
                grown[path][: self._used] = held[: self._used]
            self.columns, self._room = grown, room
        rows += range(self._used, used)
        self._used, indices = used, np.array(rows)
        for path, column in self.columns.items():
            column[indices] = values[path]
        return rows

    def free(self, rows: Sequence[int]) -> None:
        self._freed += rows
