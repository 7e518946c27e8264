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

from rwrl_data.files.container import Container, KeyedContainer, check_expansion, claimed_bytes
from rwrl_data.files.locations import Location
from rwrl_data.support import limits
from rwrl_data.support.arrays import Array

_LONGEST_HEADER = 10_000  # NumPy's own limit.
# A zip member's local header: 26 fixed bytes, then the sizes of its name and of its extra field.
_ZIP_HEADER = struct.Struct("<26xHH")


@contextlib.contextmanager
def open_npz(location: Location) -> Iterator[Container]:
    name = str(location)
    with location.open() as file, _open_archive(file) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
        limits.FEATURES.check(len(members), name)
        limits.DEPTH.check(max((x.filename.count("/") + 1 for x in members), default=0), name)
        check_expansion(name, sum(x.file_size for x in members), location.size())
        by_key = {member.filename.removesuffix(".npy"): member for member in members}
        yield KeyedContainer(by_key, lambda key: _NpyArray(archive, file, by_key[key], name))


def _open_archive(file: IO[bytes]) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(file)
    except zipfile.BadZipFile as error:
        raise ValueError(f"it is cut short or damaged ({error}).") from None


class _NpyArray:
    """One .npy member. Its checksum is verified only if it is read to the end without a jump."""

    def __init__(
        self, archive: zipfile.ZipFile, file: IO[bytes], member: zipfile.ZipInfo, file_name: str
    ) -> None:
        # For bzip2 and LZMA, zipfile sets no bound on the size of the decompressed data.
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
        # The last slice is kept, since seeking back decompresses the member again from its start.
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
    is_version_1 = npy.read_magic(stream) == (1, 0)
    size = stream.read(2 if is_version_1 else 4)
    if (count := int.from_bytes(size, "little")) > _LONGEST_HEADER:
        raise ValueError(f"{name} has a header of {count:,} bytes.")
    return _parse_header(size + stream.read(count), is_version_1)


@functools.lru_cache(maxsize=256)  # Parsing is slow, and a folder's files repeat a few headers.
def _parse_header(header: bytes, is_version_1: bool) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    npy: Any = np.lib.format
    parse = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    shape, is_fortran, dtype = parse(io.BytesIO(header))
    return shape, is_fortran, dtype
