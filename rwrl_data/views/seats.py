"""Places that samples keep for as long as they are held, for samplers that know each sample."""

import abc
from typing import Any

import numpy as np

from rwrl_data.support.arrays import Array

NO_TICKETS = np.empty(0, np.int64)


class Seating(abc.ABC):
    """Follows a view's samples as they come and go.

    A *ticket* names one sample for good. Its low bits, under `mask`, are the sample's *seat*,
    which a later sample may take over.
    """

    def __init__(self, seats: int) -> None:
        self.seats, self.mask = seats, np.array((1 << max(seats, 1).bit_length()) - 1, np.int64)
        self._seen: Any = None  # What `changes` last saw. It is replaced, never written to.

    @abc.abstractmethod
    def changes(self) -> tuple[Array, Array]:
        """The tickets that have left since the last call, and those that have come.

        The first may also list tickets that never came, and the second ones that were there.
        """

    @abc.abstractmethod
    def tickets(self) -> Array:
        """Those of all samples, in the view's order."""

    def store_keys(self, tickets: Array) -> Array:
        """What the view fetches these samples by."""
        return tickets
