"""Steps in their order of arrival."""

from collections.abc import Mapping

import numpy as np

from rwrl_data.support.arrays import Array
from rwrl_data.support.nests import Path


class StepQueue:
    """Columns that grow at the back and are consumed from the front."""

    def __init__(self, expected_steps: int) -> None:
        self._columns: dict[Path, Array] = {}
        self._room, self._start, self._stop = expected_steps, 0, 0

    def __len__(self) -> int:
        return self._stop - self._start

    def push(self, rows: Mapping[Path, Array], count: int) -> None:
        if not self._columns or self._stop + count > self._room:
            needed = len(self) + count
            fits = needed <= (self._room // 2 if self._columns else self._room)
            room = self._room if fits else 2 * needed
            columns = {path: np.empty((room, *x.shape[1:]), x.dtype) for path, x in rows.items()}
            for path, held in self.front(len(self)).items():
                columns[path][: len(held)] = held
            self._columns, self._room, self._start, self._stop = columns, room, 0, len(self)
        for path, column in self._columns.items():
            column[self._stop : self._stop + count] = rows[path]
        self._stop += count

    def front(self, count: int) -> dict[Path, Array]:
        """The oldest rows, without a copy."""
        return {path: x[self._start : self._start + count] for path, x in self._columns.items()}

    def drop(self, count: int) -> None:
        self._start += count
        if self._start == self._stop:
            self._start = self._stop = 0
