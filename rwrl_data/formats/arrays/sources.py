"""The files of arrays, or the dict, that a request stands for."""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from rwrl_data.files.bad_content import kind_of_file, wrap_errors
from rwrl_data.files.container import Container, KeyedContainer
from rwrl_data.files.locations import ChangedError, Location
from rwrl_data.files.npz import open_npz
from rwrl_data.files.tfrecord.shard_names import is_shard
from rwrl_data.formats.request import Request
from rwrl_data.support import nests
from rwrl_data.support.arrays import as_array
from rwrl_data.support.errors import DataError
from rwrl_data.support.limits import LimitError

HDF5_SUFFIXES, _NPZ_SUFFIX = (".hdf5", ".h5"), ".npz"
SUFFIXES = (*HDF5_SUFFIXES, _NPZ_SUFFIX)


class ArraySource:
    """A file, which is opened anew for each reading, so that threads and forks share no handle."""

    def __init__(self, name: str, file: Location | None) -> None:
        self.name, self.file = name, file

    @functools.cached_property
    def is_hdf5(self) -> bool:
        if self.file is None or self.file.name.lower().endswith(_NPZ_SUFFIX):
            return False
        if self.file.name.lower().endswith(HDF5_SUFFIXES):
            return True
        with self.file.open() as stream:
            return stream.read(2) != b"PK"

    @functools.cached_property
    def names(self) -> list[str]:
        """The names of the top-level arrays and groups."""
        with self.open() as container:
            return container.names()

    @contextlib.contextmanager
    def open(self) -> Iterator[Container]:
        """Opens the file. Any error within the block is reported as a fault of the file."""
        passed_on = DataError, FileNotFoundError, ConnectionError
        try:
            with wrap_errors(f"{self.name} can't be read", *passed_on), self._open() as container:
                yield container
        except (ChangedError, LimitError):
            raise
        except (DataError, FileNotFoundError):
            self.verify()
            self._refuse_other_kinds()
            raise

    def verify(self) -> None:
        """Call it after reading, since a file that is rewritten in place stays open."""
        if self.file is not None and self.file.is_local:
            self.file.verify()

    def _open(self) -> contextlib.AbstractContextManager[Container]:
        assert self.file is not None
        if not self.is_hdf5:
            return open_npz(self.file)
        from rwrl_data.files.hdf5 import open_hdf5  # h5py is slow to import.

        return open_hdf5(self.file)

    def _refuse_other_kinds(self) -> None:
        kind = self.file and kind_of_file(self.file)
        if kind and not (self.is_hdf5 and "HDF5" in kind):
            raise DataError(f"{self.name} is {kind}.") from None


class OpenSource(ArraySource):
    """A container that needs no opening."""

    def __init__(self, name: str, container: Container, file: Location | None = None) -> None:
        super().__init__(name, file)
        self._container = container

    @classmethod
    def of_dict(cls, name: str, nest: Mapping[str, Any]) -> "OpenSource":
        flat = {"/".join(path): values for path, values in nests.flatten(nest).items()}
        arrays = {key: as_array(values, key) for key, values in flat.items()}
        return cls(name, KeyedContainer(arrays, arrays.__getitem__))

    def _open(self) -> contextlib.AbstractContextManager[Container]:
        return contextlib.nullcontext(self._container)


def sources_of(request: Request, in_folder: tuple[str, ...] = (_NPZ_SUFFIX,)) -> list[ArraySource]:
    """The request's files of arrays, pinned, in the natural order of their paths.

    Of a folder's files, only those count whose names end in one of `in_folder`.
    """
    suffixes = in_folder if is_folder(request) else SUFFIXES
    return request.once((ArraySource, suffixes), lambda: _find(request, suffixes))


def is_folder(request: Request) -> bool:
    return request.arrays is None and not request.is_pattern and request.files != [request.given]


def natural_order(name: str) -> list[Any]:
    """A key for sorting, by which 'episode_9' comes before 'episode_10'."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]


def _find(request: Request, suffixes: tuple[str, ...]) -> list[ArraySource]:
    if request.arrays is not None:
        return [OpenSource.of_dict(request.name, request.arrays)]
    files = [file for file in request.files if file.name.lower().endswith(suffixes)]
    if request.options.format is not None:
        if request.files == [request.single]:  # Then its name doesn't matter.
            files = request.files
    elif any(is_shard(file.name) for file in set(request.files) - set(files)):
        return []
    files = sorted(files, key=lambda file: natural_order(file.path))
    return [ArraySource(str(file), file.pinned()) for file in files]
