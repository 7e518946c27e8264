"""What a gather copies, as plain data. A backend carries it out."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rwrl_data.store.layout import Column, Layout, Leaf
from rwrl_data.support.arrays import TEXT

FLOAT32 = np.dtype(np.float32)
_IMAGE_VALUES = 64 * 64


class Output(NamedTuple):
    """One array to make: `columns` side by side, at each row of one of the plan's row arrays."""

    rows: int  # Which row array.
    columns: tuple[Column, ...]
    shape: tuple[int, ...]  # For one row.
    dtype: np.dtype[Any]

    @classmethod
    def of_leaf(cls, layout: Layout, leaf: Leaf, rows: int) -> "Output":
        return cls(rows, (layout.columns[leaf.path],), leaf.shape, leaf.dtype)

    @classmethod
    def flat(cls, layout: Layout, leaves: Iterable[Leaf], rows: int) -> "Output":
        """The meaning of `flat=True`: the leaves' values as one float32 vector."""
        columns: list[Column] = []
        for leaf in leaves:
            column = layout.columns[leaf.path]
            if columns and (columns[-1].slab, columns[-1].stop) == (column.slab, column.start):
                column = column._replace(start=columns.pop().start)  # Neighbours are one copy.
            columns.append(column)
        return cls(rows, tuple(columns), (sum(x.stop - x.start for x in columns),), FLOAT32)


class Gather:
    """Outputs from slabs of the given dtypes.

    Attributes:
        copies: for the kernel, a line of (rows, slab, start, stop, output, output's start) for
            each copy, in the order in which they lie in memory.
        uncopied: the outputs that `copies` leaves out: text, and casts that the kernel lacks.
        copied: the outputs, with None in place of those.
        wide: the copied outputs whose rows are as large as images.
    """

    def __init__(self, outputs: Iterable[Output], slab_dtypes: Sequence[np.dtype[Any]]) -> None:
        self.outputs = tuple(outputs)
        self.uncopied: list[int] = []
        copies = []
        for number, output in enumerate(self.outputs):
            if not all(_is_copy(slab_dtypes[x.slab], output.dtype) for x in output.columns):
                self.uncopied.append(number)
                continue
            place = 0
            for slab, start, stop in output.columns:
                copies.append((output.rows, slab, start, stop, number, place))
                place += stop - start
        self.copies = np.array(sorted(copies), np.int64).reshape(-1, 6)
        left_out = set(self.uncopied)
        self.copied = tuple(None if n in left_out else x for n, x in enumerate(self.outputs))
        self.wide = [
            n for n, x in enumerate(self.copied) if x and math.prod(x.shape) >= _IMAGE_VALUES
        ]


def _is_copy(stored: np.dtype[Any], wanted: np.dtype[Any]) -> bool:
    return stored != TEXT and (stored == wanted or (stored == np.float64 and wanted == FLOAT32))
