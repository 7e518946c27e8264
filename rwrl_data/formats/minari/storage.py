"""What Minari's three kinds of storage have in common."""

import abc
import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rwrl_data.files.frames.frames import Frames
from rwrl_data.files.locations import Location
from rwrl_data.support.arrays import TEXT, Array
from rwrl_data.support.nests import Path

METADATA = "metadata.json"
HDF5 = "main_data.hdf5"
OBSERVATIONS, ACTIONS, INFOS = "observations", "actions", "infos"
SCALARS = ("rewards", "terminations", "truncations")


class Column(NamedTuple):
    """One stored array.

    Attributes:
        dtype: of numbers or TEXT. None for any other kind, such as lists of unequal lengths.
        pictures: gives each row as a string of bytes, if the rows may be encoded images.
        present: which rows have a value, if some have none.
        frames: gives a range of rows, if they are pixels that can be read in place.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any] | None
    read: Callable[[], Array]
    pictures: Callable[[], Sequence[bytes]] | None = None
    present: Array | None = None
    frames: Callable[[int, int], Frames] | None = None

    @property
    def claimed_bytes(self) -> int:
        return math.prod(self.shape) * (TEXT if self.dtype is None else self.dtype).itemsize


class OpenStorage(abc.ABC):
    @abc.abstractmethod
    def columns(self, number: int, is_survey: bool = False) -> dict[Path, Column]:
        """An episode's arrays. A survey may skip observations and actions of a fixed dtype."""

    @abc.abstractmethod
    def attributes(self, number: int) -> dict[str, Any]: ...


class Storage(abc.ABC):
    """A dataset's files.

    Attributes:
        flattens: a row of an observation or action is stored as a vector.
    """

    files: Sequence[Location]
    sidecars: Sequence[Location] = ()
    flattens = False

    @abc.abstractmethod
    def count(self) -> int:
        """The number of stored episodes."""

    @abc.abstractmethod
    def place(self, number: int) -> str: ...

    @abc.abstractmethod
    def opened(self) -> contextlib.AbstractContextManager[OpenStorage]: ...
