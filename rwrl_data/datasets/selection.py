"""Some of a dataset's episodes, in any order and with repeats. None is read until it is used."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rwrl_data.core.episodes import Episodes
from rwrl_data.formats.reader import FACTS, PIECE_BYTES, Contents, Placed, Reader
from rwrl_data.formats.request import Request
from rwrl_data.support.arrays import Array
from rwrl_data.support.fingerprint import fingerprint


class Selection(Reader):
    """The episodes at `positions` of `reader`, numbered from 0."""

    selected: Array

    def __init__(self, reader: Reader, positions: Array) -> None:
        super().__init__(reader.request)
        self._whole: Reader = reader._whole if isinstance(reader, Selection) else reader
        self.selected = positions.copy() if reader.selected is None else reader.selected[positions]
        for name in (*FACTS, "files", "sidecars", "layout", "metadata"):
            setattr(self, name, getattr(reader, name))

    @classmethod
    def claims(cls, request: Request) -> bool:
        return False

    @property
    def numbers(self) -> Array:
        return np.arange(len(self.selected))

    @functools.cached_property
    def contents(self) -> Contents:
        _, *columns = self._whole.contents
        return Contents(self.numbers, *(column[self.selected] for column in columns))

    def stored(self, numbers: Array | None) -> Iterator[Placed]:
        numbers = self.numbers if numbers is None else numbers
        positions = self.selected[numbers]
        ascends = (np.diff(positions) > 0).all()
        found = self._whole.placed_at(positions) if ascends else self._reordered(positions)
        for number in numbers.tolist():
            yield next(found)._replace(number=number)

    def load(self) -> Episodes:
        is_mapped = self.request.options.cache is not None
        return self._whole.load()[self.selected] if is_mapped else super().load()

    def least_rows(self) -> int:
        sizes = self._whole.contents.sizes
        return (
            self._whole.least_rows() * int(sizes[self.selected].sum()) // max(int(sizes.sum()), 1)
        )

    def metadata_for_copy(self) -> Mapping[str, Any]:
        return self._whole.metadata_for_copy()

    def fingerprint(self) -> str:
        return fingerprint(self._whole.fingerprint(), [self.selected.astype("i8")])

    def verify(self) -> None:
        self._whole.verify()

    def _reordered(self, positions: Array) -> Iterator[Placed]:
        """Formats read only forwards, so each few megabytes are read sorted, and then reordered."""
        piece_numbers = np.cumsum(self._whole.contents.sizes[positions]) // PIECE_BYTES
        for piece in np.split(positions, np.flatnonzero(np.diff(piece_numbers)) + 1):
            ascending, order = np.unique(piece, return_inverse=True)
            held = [_copied(placed) for placed in self._whole.placed_at(ascending)]
            yield from (held[index] for index in order)


def _copied(placed: Placed) -> Placed:
    """An episode's arrays may be slices of much larger ones, which holding them would keep."""
    leaves, entry = placed.episode
    own = {path: x.copy() if isinstance(x, np.ndarray) else x for path, x in leaves.items()}
    return placed._replace(episode=(own, entry))
