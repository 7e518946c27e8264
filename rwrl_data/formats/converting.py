"""The base of readers that apply reading options to the episodes of any format."""

from collections.abc import Iterator, Mapping
from typing import Any

from rwrl_data.formats.reader import FACTS, Placed, Reader, Units
from rwrl_data.formats.request import Request
from rwrl_data.support.arrays import Array


class ConvertingReader(Reader):
    """Has the files and facts of `stored`. A subclass gives the layout, and converts episodes."""

    def __init__(self, stored: Reader) -> None:
        super().__init__(stored.request)
        self._stored = stored
        for name in (*FACTS, "files", "sidecars", "metadata", "first_reward_row"):
            setattr(self, name, getattr(stored, name))

    @classmethod
    def claims(cls, request: Request) -> bool:
        return False

    def converted(self, episodes: Iterator[Placed]) -> Iterator[Placed]:
        return episodes

    def stored(self, numbers: Array | None) -> Iterator[Placed]:
        return self.converted(self._stored.stored(numbers))

    def units(self) -> Units:
        return self._stored.units()

    def in_units(self, units: range) -> Iterator[Placed]:
        return self.converted(self._stored.in_units(units))

    def least_rows(self) -> int:
        return self._stored.least_rows()

    def tolerated_faults(self) -> Iterator[str]:
        return self._stored.tolerated_faults()

    def metadata_for_copy(self) -> Mapping[str, Any]:
        return self._stored.metadata_for_copy()

    def verify(self) -> None:
        self._stored.verify()

    def finish_pass(self) -> None:
        self._stored.finish_pass()
