"""A table that keeps the newest records."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rwrl_data.support import nests
from rwrl_data.support.arguments import whole_number
from rwrl_data.support.arrays import Array, blank, cast
from rwrl_data.support.interrupts import uninterrupted
from rwrl_data.support.nests import Nest, Path, check_paths, common_length, leaves_of_dict
from rwrl_data.support.threads import fork_safe_lock
from rwrl_data.views.keys import KeySpace
from rwrl_data.views.table import TableView
from rwrl_data.views.trackers import SampleTracker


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
    _space: "_Records"

    def __init__(self, example: Mapping[str, Nest], capacity: int) -> None:
        self._capacity = whole_number("capacity", capacity)
        self._columns = {
            path: np.empty((self._capacity, *leaf.shape), leaf.dtype)
            for path, leaf in leaves_of_dict(example, "The example").items()
        }
        self._space = _Records(self._capacity)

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
        return self._space.version

    def __len__(self) -> int:
        return len(self._space)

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
        fitted, records = self._fitted(nests.flatten(record), ()), self._space
        with records.lock, uninterrupted():
            for column, value in fitted:
                column[records.added % self._capacity, ...] = value
            records.added += 1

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
        self._space.clear()

    def read(self, indices: Array) -> dict[str, Any]:
        with self._space.lock:
            return self._fetch(self._space.at(indices), None)

    def __getitem__(self, key: Any) -> Any:
        with self._space.lock:
            return super().__getitem__(key)

    def _fetch(self, keys: Array, rng: Any) -> dict[str, Any]:
        return super().read(keys & self._space.mask)

    def _in_order(self, column: Array) -> Array:
        return column.take(self._space.at(np.arange(len(self))) & self._space.mask, axis=0)

    def _write(self, columns: Mapping[Path, Array]) -> None:
        count, records = common_length(columns), self._space
        fitted, skipped = self._fitted(columns, (count,)), max(0, count - self._capacity)
        with records.lock, uninterrupted():
            rows = (records.added + np.arange(skipped, count)) % self._capacity
            for column, values in fitted:
                column[rows] = values[skipped:]
            records.added += count

    def _fitted(
        self, leaves: Mapping[Path, Any], leading: tuple[int, ...]
    ) -> list[tuple[Array, Array]]:
        """Each column with its new values. All are checked before any is written."""
        check_paths(leaves, self._columns)
        return [
            (x, cast(leaves[path], leading + x.shape[1:], x.dtype, nests.path_name(path)))
            for path, x in self._columns.items()
        ]


class _Records(KeySpace):
    """Record n is in row n % capacity. Its key is that row, with n // capacity in the high bits."""

    is_fixed = False

    def __init__(self, capacity: int) -> None:
        self.capacity, self.mask = capacity, (1 << capacity.bit_length()) - 1
        self.added = self._cleared = self._clearings = 0
        self.lock = fork_safe_lock()

    def __len__(self) -> int:
        with self.lock:
            return self.added - self.oldest

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=fork_safe_lock())

    @property
    def oldest(self) -> int:
        return max(self.added - self.capacity, self._cleared)

    @property
    def version(self) -> int:
        return self.added + self._clearings

    def clear(self) -> None:
        with self.lock:
            self._cleared, self._clearings = self.added, self._clearings + 1

    def at(self, indices: Array) -> Array:
        laps, rows = np.divmod(indices.astype(np.int64) + self.oldest, self.capacity)
        return laps * (self.mask + 1) + rows

    def holds(self, keys: Array) -> Array:
        return keys // (self.mask + 1) * self.capacity + (keys & self.mask) >= self.oldest

    def tracker(self) -> SampleTracker:
        return _RecordTracker(self)


class _RecordTracker(SampleTracker):
    def __init__(self, records: _Records) -> None:
        super().__init__(records.capacity)
        self._records = records

    def changes(self) -> tuple[Array, Array]:
        (first, stop), oldest = self._seen or (0, 0), self._records.oldest
        self._seen = oldest, self._records.added
        gone = np.arange(first, min(stop, oldest))
        new = np.arange(max(stop, oldest), self._records.added)
        return self._records.at(gone - oldest), self._records.at(new - oldest)

    def ids(self) -> Array:
        return self._records.at(np.arange(len(self._records)))


def _columns_of(table: TableView | Mapping[str, Nest]) -> dict[Path, Array]:
    return leaves_of_dict(dict(table) if isinstance(table, TableView) else table, "A table")
