"""Minari's main_data.hdf5, with a group for each episode."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from rwrl_data.files.bad_content import refuse_lfs_pointer, wrap_errors
from rwrl_data.files.container import Container, StoredArray, frames_of
from rwrl_data.files.locations import Location
from rwrl_data.formats.minari.storage import HDF5, Column, OpenStorage, Storage
from rwrl_data.support import nests
from rwrl_data.support.arrays import TEXT, as_array
from rwrl_data.support.errors import DataError
from rwrl_data.support.nests import Path


class Hdf5Storage(Storage):
    def __init__(self, folder: Location) -> None:
        if not (folder / HDF5).exists():
            raise DataError(f"{folder} lacks {HDF5}.")
        self._file = (folder / HDF5).pinned()
        self.files = [self._file]
        with self._file.open() as stream:
            refuse_lfs_pointer(self._file, stream.read(64))

    def count(self) -> int:
        with self.opened() as groups, wrap_errors(self._file):
            return sum(name.startswith("episode_") for name in groups.container.names())

    def place(self, number: int) -> str:
        return f"{self._file}, episode {number}"

    @contextlib.contextmanager
    def opened(self) -> Iterator["_Groups"]:
        from rwrl_data.files.hdf5 import open_hdf5

        with contextlib.ExitStack() as stack:
            try:
                with wrap_errors(self._file):
                    container = stack.enter_context(open_hdf5(self._file))
            except DataError:
                self._file.verify()  # A file that was replaced or removed is not damaged.
                raise
            yield _Groups(container)


class _Groups(OpenStorage):
    def __init__(self, container: Container) -> None:
        self.container = container

    def columns(self, number: int, is_survey: bool = False) -> dict[Path, Column]:
        arrays = self.container.arrays(f"episode_{number}")
        return {tuple(key.split("/")): _column(key, array) for key, array in arrays.items()}

    def attributes(self, number: int) -> dict[str, Any]:
        items = self.container.attributes(f"episode_{number}").items()
        return dict(nests.unflatten((tuple(key.split("/")), value) for key, value in items))


def _column(key: str, array: StoredArray) -> Column:
    import h5py

    shape, dtype = array.shape, array.dtype

    def values() -> Any:
        return as_array(array[()], key)

    def pictures() -> list[bytes]:
        return [row.tobytes() for row in array[()]]

    if h5py.check_string_dtype(dtype):
        return Column(shape, TEXT, values)
    if dtype.kind in "biuf" and dtype.itemsize <= 8:
        is_bytes = dtype == np.uint8 and len(shape) == 2  # If all images are equally long.
        column = Column(shape, dtype.newbyteorder("="), values, pictures if is_bytes else None)
        return column._replace(frames=frames_of(array))
    is_bytes = h5py.check_vlen_dtype(dtype) == np.uint8
    return Column(shape, None, values, pictures if is_bytes else None)
