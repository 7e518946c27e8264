"""Named arrays that are read only when they are sliced, and a limit on their declared size."""

import abc
import math
from collections.abc import Callable, Collection
from typing import Any, Protocol

import numpy as np

from rwrl_data.files.frames import pictures
from rwrl_data.files.frames.frames import Frames
from rwrl_data.files.frames.track import UINT8
from rwrl_data.support import limits
from rwrl_data.support.arrays import Array

# Up to this size, arrays may be any number of times larger than their file.
_HARMLESS_BYTES = 2**26


class StoredArray(Protocol):
    """An array in a file, with a known shape and dtype. Reading slices in order is fastest."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, rows: slice | tuple[()], /) -> Array: ...


def rows_inflated_together(array: StoredArray) -> int:
    """How many rows must be decompressed to read one row; 0 for an uncompressed array."""
    return int(getattr(array, "rows_inflated_together", 0))


def frames_of(array: StoredArray) -> Callable[[int, int], Frames] | None:
    """For images that can be read in place, a function from a range of rows to their `Frames`."""
    return getattr(array, "frames", None) if getattr(array, "has_frames", False) else None


class OpenCvPictures:
    """A camera's pixels, from an array whose rows are the bytes of OpenCV's JPEGs or PNGs."""

    has_frames, dtype = True, UINT8

    def __init__(self, rows: StoredArray) -> None:
        first = bytes(rows[:1][0])
        self._rows, self._codec = rows, pictures.codec_of(first)
        self.shape = (rows.shape[0], *pictures.spec_of(first)[0])

    def __getitem__(self, rows: slice | tuple[()]) -> Array:
        return np.asarray(self.frames(0, self.shape[0])[rows or slice(None)])

    def frames(self, start: int, stop: int) -> Frames:
        rows: Any = self._rows
        in_place = hasattr(rows, "pictures") and rows.pictures(self._codec, self.shape[1:])
        if isinstance(in_place, Frames):
            return in_place[start:stop]
        contents = [bytes(row).rstrip(b"\0") for row in rows[start:stop]]
        return Frames.of_pictures(contents, self.shape[1:], UINT8, pictures.BgrPictures)


def claimed_bytes(array: StoredArray) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


class Container(abc.ABC):
    """An open file or a dict of arrays. Arrays may lie in groups, with keys like 'group/array'."""

    @abc.abstractmethod
    def names(self, group: str = "") -> list[str]:
        """The names of the arrays and groups directly in the group."""

    @abc.abstractmethod
    def arrays(
        self, group: str = "", names: Collection[str] | None = None
    ) -> dict[str, StoredArray]:
        """The arrays below the group, by keys relative to it. `names` picks among its members."""

    def attributes(self, group: str = "", skipped: Collection[str] = ()) -> dict[str, Any]:
        """The numbers and text that HDF5 attaches to a group."""
        return {}


class KeyedContainer(Container):
    """A flat list of keys, in which a group is only a common prefix."""

    def __init__(self, keys: Collection[str], open_array: Callable[[str], StoredArray]) -> None:
        self._keys, self._open_array = keys, open_array

    def names(self, group: str = "") -> list[str]:
        return list(dict.fromkeys(key.partition("/")[0] for key in self._below(group)))

    def arrays(
        self, group: str = "", names: Collection[str] | None = None
    ) -> dict[str, StoredArray]:
        return {
            inner: self._open_array(key)
            for inner, key in self._below(group).items()
            if names is None or inner.partition("/")[0] in names
        }

    def _below(self, group: str) -> dict[str, str]:
        prefix = f"{group}/" if group else ""
        return {key[len(prefix) :]: key for key in self._keys if key.startswith(prefix)}


def check_expansion(name: str, claimed: int, file_bytes: int) -> None:
    """Refuses arrays far larger than their file. A tiny HDF5 file can declare any size."""
    if claimed > _HARMLESS_BYTES:
        subject = f"{name}, whose arrays claim {claimed:,} bytes,"
        limits.EXPANSION.check(claimed // max(file_bytes, 1), subject)
