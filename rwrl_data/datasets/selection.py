"""Some of a dataset's episodes, in any order and with repeats. None is read until it is used."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rwrl_data.core.episodes import Episodes
from rwrl_data.formats.reader import FACTS, Contents, Placed, Reader, Units
from rwrl_data.formats.request import Request
from rwrl_data.support.arrays import Array
from rwrl_data.support.fingerprint import fingerprint


class Selection(Reader):
    """The episodes at `positions` of `reader`, numbered from 0."""

    selected: Array

    def __init__(self, reader: Reader, positions: Array) -> None:
        super().__init__(reader.request)
        self._whole = reader.whole
        self.selected = positions.copy() if reader.selected is None else reader.selected[positions]
        for name in (*FACTS, "files", "sidecars", "layout", "metadata", "is_cached"):
            setattr(self, name, getattr(reader, name))

    @classmethod
    def claims(cls, request: Request) -> bool:
        return False

    @property
    def whole(self) -> Reader:
        return self._whole

    @property
    def numbers(self) -> Array:
        return np.arange(len(self.selected))

    @functools.cached_property
    def contents(self) -> Contents:
        _, *columns = self._whole.contents
        return Contents(self.numbers, *(column[self.selected] for column in columns))

    def stored(self, numbers: Array | None) -> Iterator[Placed]:
        numbers = self.numbers if numbers is None else numbers
        found = self._whole.placed_at(self.selected[numbers])
        for number in numbers.tolist():
            yield next(found)._replace(number=number)

    def load(self) -> Episodes:
        is_mapped = self.request.options.cache is not None
        return self._whole.load()[self.selected] if is_mapped else super().load()

    def units(self) -> Units:
        units = Units.of(self.contents.sizes)
        units.may_begin[1:] = self._whole.reads_in_any_order()
        return units

    def stored_numbers(self, positions: Array) -> Array:
        return self._whole.stored_numbers(self.selected[positions])

    def least_rows(self) -> int:
        return self._share_of(self._whole.least_rows())

    def stored_bytes(self) -> int:
        return self._share_of(self._whole.stored_bytes())

    def _share_of(self, total: int) -> int:
        sizes = self._whole.contents.sizes
        return total * int(sizes[self.selected].sum()) // max(int(sizes.sum()), 1)

    def metadata_for_copy(self) -> Mapping[str, Any]:
        return self._whole.metadata_for_copy()

    def fingerprint(self) -> str:
        return fingerprint(self._whole.fingerprint(), [self.selected.astype("i8")])

    def verify(self) -> None:
        self._whole.verify()
