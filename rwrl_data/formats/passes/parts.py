"""Cutting a dataset into parts, without reading its episodes. The cut never depends on workers."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rwrl_data.core.episodes import Episodes, episode_store
from rwrl_data.files.locations import Location
from rwrl_data.formats.converting import ConvertingReader
from rwrl_data.formats.reader import Contents, Placed, Reader, Units
from rwrl_data.formats.request import ReadOptions, Request
from rwrl_data.support.arrays import Array, offsets

_WANTED_PARTS = 128  # Enough to keep a few dozen workers busy to the end.
_FEW_FILES = 64


class Part(NamedTuple):
    """Some of a reader's `units`; or the episodes with these `numbers`; or with neither, all."""

    units: range | None = None
    numbers: Array | None = None

    @property
    def is_whole(self) -> bool:
        return self.units is None and self.numbers is None


class PartSize(NamedTuple):
    """Bounds on a part's bytes, which with `decodes` count frames as their pixels."""

    least: int = 2**20
    most: int = 2**30
    decodes: bool = True


def cut_by_size(reader: Reader, size: PartSize) -> list[Part]:
    units, by_number = reader.units(), reader.selected is not None
    if size.decodes and _has_few_files_of_frames(reader, units):
        units, by_number = Units.of(reader.contents.sizes), True
    if len(units.sizes) < 2:
        return [Part()]
    total = _bytes_of(reader, size.decodes)
    # A whole multiple, so that a writer which cuts its files at `least` leaves no scraps.
    each = min(max(total // _WANTED_PARTS // size.least, 1) * size.least, size.most)
    before = offsets(units.sizes)[:-1] * (total / max(int(units.sizes.sum()), 1))
    starts = np.flatnonzero(units.may_begin)
    starts = starts[np.diff(before[starts] // each, prepend=-1) > 0].tolist()
    if len(starts) < 2:
        return [Part()]
    runs = itertools.starmap(range, itertools.pairwise([*starts, len(before)]))
    if not by_number:
        return [Part(units=run) for run in runs]
    return [Part(numbers=reader.stored_numbers(np.array(run))) for run in runs]


def _has_few_files_of_frames(reader: Reader, units: Units) -> bool:
    """Whether to cut within files. Finding their episodes then costs little beside decoding."""
    files = reader.files
    return (
        bool(reader.layout.encoded)
        and reader.selected is None
        and len(units.sizes) == len(files) < _FEW_FILES
        and all(file.is_local for file in files)
        and reader.reads_in_any_order()
        and len(reader.numbers) > len(files)
    )


def cut_by_counts(reader: Reader, counts: Sequence[int]) -> list[Part] | None:
    """Parts of so many episodes each. None if a part could be read only from a file's start."""
    if len(counts) < 2 or not reader.reads_in_any_order():
        return None
    bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
    return [Part(numbers=reader.stored_numbers(np.arange(*pair))) for pair in bounds]


def _bytes_of(reader: Reader, decodes: bool) -> int:
    layout, rows = reader.layout, reader.least_rows()
    if not layout.encoded:
        return rows * layout.row_bytes
    return max(rows * layout.decoded_row_bytes * decodes, reader.stored_bytes())


class PartReader(ConvertingReader):
    """A part as a dataset of its own, to be read from its first episode to its last."""

    def __init__(self, whole: Reader, part: Part) -> None:
        super().__init__(whole)
        if part.is_whole:
            part = Part(units=range(len(whole.units().sizes)))
        self.layout, self._part = whole.layout, part

    def stored(self, numbers: Array | None) -> Iterator[Placed]:
        assert numbers is None
        if self._part.units is not None:
            return self._stored.in_units(self._part.units)
        assert self._part.numbers is not None
        return self._stored.numbered(self._part.numbers)

    def finish_pass(self) -> None:
        """The process that has the whole dataset does that, once."""


class HeldReader(Reader):
    """`Episodes` as a dataset. A worker is sent the episodes of its part."""

    name = title = boundaries = ""

    def __init__(self, episodes: Episodes, first_number: int = 0) -> None:
        super().__init__(Request(Location.of("memory://episodes"), [], ReadOptions()))
        self.episodes, self.first_number = episodes, first_number
        self.layout, self.metadata, self.files = episodes.layout, episodes.metadata, []

    def __reduce__(self) -> tuple[object, ...]:
        return HeldReader, (self.episodes, self.first_number)

    @classmethod
    def claims(cls, request: Request) -> bool:
        return False

    def of_part(self, part: Part) -> "HeldReader":
        numbers = part.units if part.numbers is None else part.numbers
        if numbers is None:
            return self
        first = int(numbers[0]) if len(numbers) else 0
        return HeldReader(self.episodes[first : first + len(numbers)], first)

    def stored(self, numbers: Array | None) -> Iterator[Placed]:
        store = episode_store(self.episodes)
        for number in range(len(self.episodes)) if numbers is None else numbers.tolist():
            own = self.first_number + number
            yield Placed(own, f"Episode {own}", store.episode(number))

    @property
    def contents(self) -> Contents:
        sizes = (self.episodes.lengths + 1) * self.layout.row_bytes
        return Contents.of(np.arange(len(sizes)), sizes)

    def units(self) -> Units:
        return Units.of(self.contents.sizes)

    def stored_bytes(self) -> int:
        columns = episode_store(self.episodes).catalog.frames.values()
        return super().stored_bytes() + sum(x.stored_bytes for column in columns for x in column)
