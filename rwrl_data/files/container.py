"""Named arrays that are read only when they are sliced, and the limits on what they may claim."""

import abc
import math
from collections.abc import Collection, Mapping
from typing import Any, Protocol

import numpy as np

from rwrl_data.support import limits
from rwrl_data.support.arrays import Array

# Up to this size, arrays may be any multiple of their file.
_HARMLESS_BYTES = 2**26


class StoredArray(Protocol):
    """Its shape and dtype are known before it is read. Ascending slices are the quickest."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, rows: slice | tuple[()], /) -> Array: ...


def rows_inflated_together(array: StoredArray) -> int:
    """How many rows it may take to get at one. It is 0 for an array that isn't compressed."""
    return int(getattr(array, "rows_inflated_together", 0))


def claimed_bytes(array: StoredArray) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


class Container(abc.ABC):
    """An open file or a dict. In a key, '/' follows the name of a group."""

    @abc.abstractmethod
    def names(self, group: str = "") -> list[str]:
        """What the group holds directly: arrays and groups."""

    @abc.abstractmethod
    def arrays(
        self, group: str = "", names: Collection[str] | None = None
    ) -> dict[str, StoredArray]:
        """All arrays below the group, or below these of its `names`, by their keys within it."""

    def attributes(self, group: str = "", but: Collection[str] = ()) -> dict[str, Any]:
        """The numbers and text that HDF5 attaches to a group."""
        return {}


class KeyedContainer(Container):
    """One whose groups are no more than the beginnings of its keys."""

    def __init__(self, keys: Collection[str]) -> None:
        self._keys = keys

    @abc.abstractmethod
    def array(self, key: str) -> StoredArray: ...

    def names(self, group: str = "") -> list[str]:
        return list(dict.fromkeys(key.partition("/")[0] for key in self._below(group)))

    def arrays(
        self, group: str = "", names: Collection[str] | None = None
    ) -> dict[str, StoredArray]:
        return {
            inner: self.array(key)
            for inner, key in self._below(group).items()
            if names is None or inner.partition("/")[0] in names
        }

    def _below(self, group: str) -> dict[str, str]:
        prefix = f"{group}/" if group else ""
        return {key[len(prefix) :]: key for key in self._keys if key.startswith(prefix)}


class DictContainer(KeyedContainer):
    def __init__(self, arrays: Mapping[str, Array]) -> None:
        super().__init__(arrays)
        self._arrays = arrays

    def array(self, key: str) -> StoredArray:
        return self._arrays[key]


def check_expansion(name: str, claimed: int, file_bytes: int) -> None:
    """Refuses arrays far larger than their file. HDF5 makes up the rows that were never written."""
    if claimed > _HARMLESS_BYTES:
        subject = f"{name}, whose arrays claim {claimed:,} bytes,"
        limits.EXPANSION.check(claimed // max(file_bytes, 1), subject)
