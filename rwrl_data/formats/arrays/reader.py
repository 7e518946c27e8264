"""The reader of every format whose files are named arrays."""

import abc
import contextlib
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rwrl_data.core.episodes import Episodes
from rwrl_data.files.locations import Location
from rwrl_data.formats.arrays.sources import (
    HDF5_SUFFIXES,
    SUFFIXES,
    ArraySource,
    is_folder,
    sources_of,
)
from rwrl_data.formats.reader import Contents, Placed, Reader, Units
from rwrl_data.formats.renaming import renamed
from rwrl_data.formats.request import Request
from rwrl_data.store.layout import Layout
from rwrl_data.store.packing import Packer
from rwrl_data.support.arrays import Array, offsets
from rwrl_data.support.errors import DataError
from rwrl_data.support.json_values import merge_metadata

_MOST_TRIED = 20


class Part(abc.ABC):
    """Consecutive episodes of a dataset, such as one file's. It numbers them from 0."""

    name: str
    layout: Layout
    metadata: Mapping[str, Any]
    losses: Sequence[str]
    expected_rows: int

    @property
    @abc.abstractmethod
    def lengths(self) -> Array:
        """Each stored episode's number of steps. One that has none is left out by reading."""

    @abc.abstractmethod
    def stored(self, numbers: Array | None) -> Iterator[Placed]:
        """As `Reader.stored`."""

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def is_sequential(self) -> bool:
        return False

    @abc.abstractmethod
    def least_rows(self) -> int:
        """As `Reader.least_rows`."""

    def pack(self, packer: Packer) -> None:
        for _, _, episode in self.stored(None):
            packer.append(*episode)

    def tolerated_faults(self) -> Iterator[str]:
        return iter(())


class ArrayReader(Reader):
    """A format says which names are its own, and what part a file makes."""

    takes = frozenset({"rename"})

    @classmethod
    @abc.abstractmethod
    def recognises(cls, source: ArraySource, names: Collection[str]) -> bool:
        """Whether the file is of this format. `names` are its top-level keys, once renamed."""

    @abc.abstractmethod
    def parts_of(self, sources: Sequence[ArraySource]) -> Sequence[Part]: ...

    @classmethod
    def claims(cls, request: Request) -> bool:
        # A folder of such files is more likely several datasets than one.
        sources = [] if is_folder(request) else sources_of(request)
        return any(cls.recognises(source, top_names(source, request)) for source in sources)

    @classmethod
    def suggested(cls, place: Location, names_within: Sequence[str]) -> Location | None:
        return place if place.name.lower().endswith(SUFFIXES) else None

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        if not (sources := self.sources()):
            raise DataError(
                f"{request.name} is no HDF5 or npz file, nor a pattern of such files, such as "
                "FOLDER/*.hdf5."
            )
        self.files = [source.file for source in sources if source.file is not None]
        self.check_kinds(sources)
        self._parts = self.parts_of(sources)
        first, *others = self._parts
        encoded = {path: x for part in self._parts for path, x in part.layout.encoded.items()}
        self.layout = Layout(first.layout.leaves, encoded)
        for part in others:
            if difference := self.layout.difference(part.layout):
                raise DataError(f"{part.name}: {difference}, unlike in {first.name}.")
        self.metadata = merge_metadata(part.metadata for part in self._parts)
        self.losses = list(dict.fromkeys(loss for part in self._parts for loss in part.losses))

    def sources(self) -> Sequence[ArraySource]:
        return sources_of(self.request)

    def check_kinds(self, sources: Sequence[ArraySource]) -> None:
        for source in sources if self.request.options.format is None else ():
            if not self.recognises(source, top_names(source, self.request)):
                raise DataError(
                    f"{source.name} is no {self.title} data, unlike other files that "
                    f"{self.request.name} matches. Narrow the pattern."
                )

    @functools.cached_property
    def contents(self) -> Contents:
        if self.request.on_fault is not None:  # Only reading tells which episodes are damaged.
            found = super().contents
            numbers, sizes = found.numbers, found.sizes
        else:
            lengths = np.concatenate([part.lengths for part in self._parts])
            numbers = np.flatnonzero(lengths)
            sizes = (lengths[numbers] + 1) * self.layout.row_bytes
            if any(leaf.dtype.hasobject for leaf in self.layout.leaves):
                sizes = super().contents.sizes  # Only reading tells the size of text.
        files = np.searchsorted(self._first_numbers, numbers, "right") - 1
        is_sequential = np.array([part.is_sequential for part in self._parts])
        return Contents(numbers, sizes, files, is_sequential[files])

    def stored(self, numbers: Array | None) -> Iterator[Placed]:
        first = 0
        for index, part in enumerate(self._parts):
            wanted = None
            if numbers is not None:
                bounds = self._first_numbers[index : index + 2]
                wanted = numbers[slice(*np.searchsorted(numbers, bounds))] - first
            if wanted is None or len(wanted):
                for placed in part.stored(wanted):
                    yield placed._replace(number=first + placed.number)
            first += len(part)

    def units(self) -> Units:
        units = Units.of(np.ones(self._first_numbers[-1]))
        for part, first in zip(self._parts, self._first_numbers.tolist(), strict=False):
            units.may_begin[first + 1 : first + len(part)] = not part.is_sequential
        return units

    def expected_rows(self) -> int:
        return sum(part.expected_rows for part in self._parts)

    def least_rows(self) -> int:
        return sum(part.least_rows() for part in self._parts)

    def load(self) -> Episodes:
        packer = Packer(self.layout, self.expected_rows())
        with packer.touching_ahead():
            for part in self._parts:
                part.pack(packer)
        self.finish_pass()
        return Episodes(packer.finish(), self.metadata)

    def tolerated_faults(self) -> Iterator[str]:
        return (fault for part in self._parts for fault in part.tolerated_faults())

    @functools.cached_property
    def _first_numbers(self) -> Array:
        return offsets(np.array([len(part) for part in self._parts]))


class Hdf5FolderReader(ArrayReader):
    """For a format whose datasets are usually folders of HDF5 files."""

    yields_to = ("shards", "rlds", "minari", "lerobot")

    @classmethod
    def claims(cls, request: Request) -> bool:
        for source in sources_of(request, HDF5_SUFFIXES)[:_MOST_TRIED]:
            with contextlib.suppress(DataError):  # A damaged file may come first.
                if source.is_hdf5 and cls._claims_file(source, request):
                    return True
        return False

    @classmethod
    def _claims_file(cls, source: ArraySource, request: Request) -> bool:
        return cls.recognises(source, top_names(source, request))

    def sources(self) -> Sequence[ArraySource]:
        return sources_of(self.request, HDF5_SUFFIXES)


def top_names(source: ArraySource, request: Request) -> set[str]:
    """The file's top-level keys, after the user's renaming."""
    rename = request.options.rename or {}
    moved = (new for old, new in rename.items() if "/" in old)
    names = (*(renamed(name, rename) for name in source.names), *moved)
    return {name.partition("/")[0] for name in names}
