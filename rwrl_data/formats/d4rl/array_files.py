"""HDF5 and npz files as mappings of arrays, which are read only when they are sliced."""

import contextlib
import math
import zipfile
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np

from rwrl_data.formats.files import Location
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import DataError


@contextlib.contextmanager
def hdf5_arrays(location: Location) -> Iterator[Mapping[str, Any]]:
    import h5py

    with contextlib.ExitStack() as stack:
        source = location.path if location.is_local else stack.enter_context(location.open())
        file = stack.enter_context(h5py.File(source, "r"))
        found: dict[str, Any] = {}
        file.visititems(found.__setitem__)
        arrays = {key: item for key, item in found.items() if isinstance(item, h5py.Dataset)}
        for key, array in arrays.items():
            if array.external or array.is_virtual:
                raise DataError(
                    f"{location}: {key!r} is kept in another file, which is not followed."
                )
        yield arrays


@contextlib.contextmanager
def npz_arrays(location: Location) -> Iterator[Mapping[str, Any]]:
    """A slice must neither start nor stop before the previous slice of that array did."""
    with contextlib.ExitStack() as stack:
        archive = stack.enter_context(zipfile.ZipFile(stack.enter_context(location.open())))
        yield {
            member.filename.removesuffix(".npy"): _npy(
                stack.enter_context(archive.open(member)), member
            )
            for member in archive.infolist()
            if not member.is_dir()
        }


def _npy(stream: IO[bytes], member: zipfile.ZipInfo) -> Any:
    npy: Any = np.lib.format
    is_short = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(stream)
    if dtype.hasobject:
        raise ValueError(f"{member.filename} holds pickled objects, which are never loaded.")
    # The archive's checksum is verified only if the array reaches the member's end.
    if stream.tell() + math.prod(shape) * dtype.itemsize != member.file_size:
        raise ValueError(f"the size of {member.filename} is not that of {dtype}{list(shape)}.")
    if shape and not is_fortran:
        return _NpyRows(stream, shape, dtype)
    stream.seek(0)
    return npy.read_array(stream, allow_pickle=False)


class _NpyRows:
    """Goes through the stream once, since a step back would inflate it again from its start."""

    compression = "zip"  # As h5py has it.

    def __init__(self, stream: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.shape, self.dtype, self._stream = shape, dtype, stream
        self._start, self._held = 0, np.empty((0, *shape[1:]), dtype)

    def __getitem__(self, key: slice | tuple[()]) -> Array:
        start, stop, _ = (key or slice(None)).indices(self.shape[0])
        shape = (stop - self._start - len(self._held), *self.shape[1:])
        content = self._stream.read(math.prod(shape) * self.dtype.itemsize)
        fresh = np.frombuffer(content, self.dtype).reshape(shape)
        rows: Array = np.concatenate([self._held[start - self._start :], fresh])
        self._start, self._held = start, rows
        return rows
