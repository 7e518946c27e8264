"""npz files, read a few rows at a time. Nothing is unpickled."""

import contextlib
import functools
import io
import math
import struct
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from rwrl_data.files.container import (
    Container,
    KeyedContainer,
    StoredArray,
    check_expansion,
    claimed_bytes,
)
from rwrl_data.files.locations import Location
from rwrl_data.support import limits
from rwrl_data.support.arrays import Array

_LONGEST_HEADER = 10_000  # As NumPy has it.
# A member's own header in a zip file: fixed fields, then the sizes of a name and of further fields.
_ZIP_HEADER = struct.Struct("<26xHH")


@contextlib.contextmanager
def open_npz(location: Location) -> Iterator[Container]:
    with location.open() as file, zipfile.ZipFile(file) as archive:
        yield _Npz(archive, file, location)


class _Npz(KeyedContainer):
    def __init__(self, archive: zipfile.ZipFile, file: IO[bytes], location: Location) -> None:
        members, name = [x for x in archive.infolist() if not x.is_dir()], str(location)
        limits.FEATURES.check(len(members), name)
        limits.DEPTH.check(max((x.filename.count("/") + 1 for x in members), default=0), name)
        check_expansion(name, sum(x.file_size for x in members), location.size())
        self._members = {member.filename.removesuffix(".npy"): member for member in members}
        self._archive, self._file, self._name = archive, file, name
        super().__init__(self._members)

    def array(self, key: str) -> StoredArray:
        return _NpyArray(self._archive, self._file, self._members[key], self._name)


class _NpyArray:
    """The archive's checksum is verified by a reading that gets to the end without a jump."""

    def __init__(
        self, archive: zipfile.ZipFile, file: IO[bytes], member: zipfile.ZipInfo, file_name: str
    ) -> None:
        # Python inflates the other methods without a bound on the result.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{member.filename} is compressed in a way that NumPy doesn't write.")
        self._stream, self._file, self._member = archive.open(member), file, member
        self._name = f"{file_name}: {member.filename}"
        self.shape, self._is_fortran, self.dtype = _read_header(self._stream, member.filename)
        self._header_bytes = self._stream.tell()
        if self.dtype.hasobject:
            raise ValueError(
                f"{member.filename} holds pickled objects, which are never loaded. Pass a dict of "
                "the other arrays, from np.load."
            )
        size = self._header_bytes + claimed_bytes(self)
        if size != member.file_size or min(self.shape, default=0) < 0:
            described = f"{self.dtype}{list(self.shape)}"
            raise ValueError(f"the size of {member.filename} is not that of {described}.")
        self._row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._is_deflated = member.compress_type == zipfile.ZIP_DEFLATED
        is_sequential = self._is_deflated or self._is_fortran
        self.rows_inflated_together = self.shape[0] if self.shape and is_sequential else 0
        # The last slice is held, since a step back would inflate the member again from its start.
        self._held_start, self._held = 0, np.empty((0, *self.shape[1:]), self.dtype)

    def __getitem__(self, rows: slice | tuple[()]) -> Array:
        if self._is_fortran or not self.shape:
            return np.asarray(self._whole[rows])
        start, stop, _ = (rows or slice(None)).indices(self.shape[0])
        held_stop = self._held_start + len(self._held)
        if not self._held_start <= start < held_stop:
            values = self._read(start, stop)
        elif stop <= held_stop:
            return self._held[start - self._held_start : stop - self._held_start]
        else:
            parts = self._held[start - self._held_start :], self._read(held_stop, stop)
            values = np.concatenate(parts)
        self._held_start, self._held = start, values
        return values

    @functools.cached_property
    def _whole(self) -> Array:
        limits.RECORD_BYTES.check(claimed_bytes(self), f"{self._name}, which is read whole,")
        return np.frombuffer(self._stream.read(), self.dtype).reshape(self.shape, order="F")

    def _read(self, start: int, stop: int) -> Array:
        offset = self._header_bytes + start * self._row_bytes
        size = (stop - start) * self._row_bytes
        if self._is_deflated or offset == self._stream.tell():
            self._stream.seek(offset)
            content = self._stream.read(size)
        else:  # The archive's stream would read all that it jumps over.
            self._file.seek(self._member.header_offset)
            sizes = _ZIP_HEADER.unpack(self._file.read(_ZIP_HEADER.size))
            self._file.seek(sum(sizes) + offset, io.SEEK_CUR)
            content = self._file.read(size)
        return np.frombuffer(content, self.dtype).reshape(stop - start, *self.shape[1:])


def _read_header(stream: IO[bytes], name: str) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    npy: Any = np.lib.format
    is_short = npy.read_magic(stream) == (1, 0)
    size = stream.read(2 if is_short else 4)
    if (count := int.from_bytes(size, "little")) > _LONGEST_HEADER:
        raise ValueError(f"{name} has a header of {count:,} bytes.")
    return _parse_header(size + stream.read(count), is_short)


@functools.lru_cache(maxsize=256)  # A folder of episodes repeats a few headers.
def _parse_header(header: bytes, is_short: bool) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    npy: Any = np.lib.format
    parse = npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0
    shape, is_fortran, dtype = parse(io.BytesIO(header))
    return shape, is_fortran, dtype
