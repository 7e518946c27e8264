"""Sequences whose length varies from step to step, as one array and a mask."""

import dataclasses
import math
from typing import Any

import numpy as np

from rwrl_data.formats.rlds.features import Ragged
from rwrl_data.support import limits
from rwrl_data.support.arrays import Array, blank


@dataclasses.dataclass
class Extent:
    """The largest size that a field has on each axis of a row, and which axes vary."""

    sizes: dict[int, int] = dataclasses.field(default_factory=dict)
    last_varying: int = -1
    dtype: np.dtype[Any] | None = None

    def include(self, rows: Ragged, axis: int = -1) -> None:
        """Grows the extent to hold `rows`. Axis -1 is the axis of the rows themselves."""
        is_array = isinstance(rows, np.ndarray)
        shape = np.shape(rows) if is_array else (len(rows),)
        for number, size in enumerate(shape, axis):
            if number >= 0 and self.sizes.setdefault(number, size) != size:
                self.sizes[number] = max(self.sizes[number], size)
                self.last_varying = max(self.last_varying, number)
            if size == 0:  # The axes within it have no size to speak of.
                break
        if isinstance(rows, np.ndarray):
            self.dtype = rows.dtype if rows.size or self.dtype is None else self.dtype
        else:
            for part in rows:
                self.include(part, axis + 1)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size for _, size in sorted(self.sizes.items()))

    def padded(self, rows: Ragged, name: str) -> tuple[Array, Array]:
        """The values, and a mask over the axes up to the last that varies."""
        shape, dtype = (len(rows), *self.shape), np.dtype(self.dtype)
        limits.RECORD_BYTES.check(math.prod(shape) * dtype.itemsize, f"{name!r}, once padded,")
        values = np.full(shape, blank(dtype), dtype)
        mask = np.zeros(shape[: self.last_varying + 2], bool)
        _fill(values, mask, rows, ())
        return values, mask


def _fill(values: Array, mask: Array, part: Ragged, index: tuple[int, ...]) -> None:
    if isinstance(part, list):
        for number, item in enumerate(part):
            _fill(values, mask, item, (*index, number))
    elif part.size:
        where: Any = (*index, *map(slice, part.shape))
        values[where] = part
        mask[where[: mask.ndim]] = True
