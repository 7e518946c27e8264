"""A table that keeps the newest records."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rwrl_data.support import nests
from rwrl_data.support.arguments import whole_number
from rwrl_data.support.arrays import Array, blank, cast
from rwrl_data.support.nests import Nest, Path, check_paths, common_length, leaves_of_dict
from rwrl_data.views.table import TableView


class RingTable(TableView):
    """Exactly the newest `capacity` records, read like an `rd.Table`, the oldest first.

    Args:
        example: one record, a dict nested to any depth. It gives the shapes and dtypes, and is not
            added.
        capacity: in records.

    Example:
        >>> ring = rd.RingTable({"score": 0}, capacity=2)
        >>> ring.extend({"score": [1, 2, 3]})
        >>> ring["score"].tolist()
        [2, 3]
    """

    is_fixed = False

    def __init__(self, example: Mapping[str, Nest], capacity: int) -> None:
        self._capacity = whole_number("capacity", capacity)
        self._columns = {
            path: np.empty((self._capacity, *leaf.shape), leaf.dtype)
            for path, leaf in leaves_of_dict(example, "The example").items()
        }
        self._added = self._cleared = 0

    @classmethod
    def from_table(cls, table: TableView | Mapping[str, Nest], capacity: int) -> "RingTable":
        """A ring that starts with some records.

        Args:
            table: a table, or a dict of arrays with a common first axis.
            capacity: in records. The last that fit are kept.

        Returns:
            The ring.

        Example:
            >>> rd.RingTable.from_table({"score": [1, 2, 3]}, capacity=2)["score"].tolist()
            [2, 3]
        """
        columns = _columns_of(table)
        example = (
            (path, np.full(x.shape[1:], blank(x.dtype), x.dtype)) for path, x in columns.items()
        )
        ring = cls(nests.unflatten(example), capacity)
        ring._write(columns)
        return ring

    @property
    def capacity(self) -> int:
        """The most records that it holds."""
        return self._capacity

    @property
    def version(self) -> int:
        return self._cleared + self._added

    def __len__(self) -> int:
        return min(self._added, self._capacity)

    def add(self, record: Mapping[str, Nest]) -> None:
        """Adds one record, in place of the oldest if the ring is full.

        Args:
            record: like the example. Floats are rounded to a leaf's float type.

        Raises:
            ValueError: a leaf is missing, unexpected or doesn't fit. Nothing has then changed.

        Example:
            >>> ring = rd.RingTable({"score": 0}, capacity=2)
            >>> ring.add({"score": 7})
            >>> ring["score"].tolist()
            [7]
        """
        if not isinstance(record, Mapping):
            raise TypeError(f"A record must be a dict of arrays, not a {type(record).__name__}.")
        slot = self._added % self._capacity
        for column, value in self._fitted(nests.flatten(record), ()):
            column[slot, ...] = value
        self._added += 1

    def extend(self, table: TableView | Mapping[str, Nest]) -> None:
        """Adds many records, in order.

        Args:
            table: a table, or a dict of arrays with a common first axis.

        Raises:
            ValueError: a leaf is missing, unexpected or doesn't fit. Nothing has then changed.

        Example:
            >>> ring = rd.RingTable({"score": 0}, capacity=2)
            >>> ring.extend({"score": [1, 2]})
            >>> len(ring)
            2
        """
        self._write(_columns_of(table))

    def clear(self) -> None:
        """Forgets all records.

        Example:
            >>> ring = rd.RingTable({"score": 0}, capacity=2)
            >>> ring.add({"score": 7})
            >>> ring.clear()
            >>> len(ring)
            0
        """
        self._added, self._cleared = 0, self.version + 1

    def read(self, indices: Array) -> dict[str, Any]:
        return super().read(self._slots(indices))

    def _in_order(self, column: Array) -> Array:
        return column.take(self._slots(np.arange(len(self))), axis=0)

    def _slots(self, indices: Array) -> Array:
        slots: Array = (indices + (self._added - len(self))) % self._capacity
        return slots

    def _write(self, columns: Mapping[Path, Array]) -> None:
        count = common_length(columns)
        skipped = max(0, count - self._capacity)
        slots = (self._added + np.arange(skipped, count)) % self._capacity
        for column, values in self._fitted(columns, (count,)):
            column[slots] = values[skipped:]
        self._added += count

    def _fitted(
        self, leaves: Mapping[Path, Any], leading: tuple[int, ...]
    ) -> list[tuple[Array, Array]]:
        """Each column with its new values. All are checked before any is written."""
        check_paths(leaves, self._columns)
        return [
            (x, cast(leaves[path], leading + x.shape[1:], x.dtype, nests.path_name(path)))
            for path, x in self._columns.items()
        ]


def _columns_of(table: TableView | Mapping[str, Nest]) -> dict[Path, Array]:
    return leaves_of_dict(dict(table) if isinstance(table, TableView) else table, "A table")
