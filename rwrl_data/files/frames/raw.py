"""Frames that are the rows of an array: in a run of bytes each, or in HDF5's chunks."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np

from rwrl_data.files.frames.pictures import BgrPictures, decode_picture
from rwrl_data.files.frames.track import Address, Size, Track, read_exactly
from rwrl_data.files.locations import Location
from rwrl_data.support.arrays import Array

RAW = "raw"


class RawFrames(Track):
    def decode(
        self,
        file: BinaryIO,
        addresses: Sequence[Address],
        buffers: Sequence[Array | None],
        size: Size,
    ) -> Iterator[Array]:
        for (start, length, _), buffer in zip(addresses, buffers, strict=True):
            pixels = np.empty(self.shape, self.dtype) if buffer is None else buffer
            file.seek(start)
            if file.readinto(pixels.data) != length:  # type: ignore[attr-defined]
                raise ValueError("the file is cut short.")
            yield pixels


class PaddedPictures(BgrPictures):
    """OpenCV's pictures in the rows of an array, padded with zeros. They have no checksums."""

    def content(self, file: BinaryIO, address: Address) -> bytes:
        return read_exactly(file, *address[:2])


@dataclasses.dataclass(frozen=True, eq=False)
class Hdf5Frames(Track):
    """Arrays that only HDF5 can read, since they are compressed, or cut across their frames.

    An address has the frame's row as its `start`, and the array's number in `arrays` in place of a
    checksum. Its `size` is the frame's share of the array's bytes.
    """

    arrays: dict[str, int] = dataclasses.field(default_factory=dict)

    def decode(
        self,
        file: BinaryIO,
        addresses: Sequence[Address],
        buffers: Sequence[Array | None],
        size: Size,
    ) -> Iterator[Array]:
        import h5py

        assert isinstance(self.source, Location)
        names = list(self.arrays)
        with h5py.File(self.source.path, "r") as opened:
            # An array that stays open keeps its inflated chunks for the neighbouring frames.
            array_at = functools.lru_cache(maxsize=8)(lambda index: opened[names[index]])
            for row, _, index in addresses:
                yield array_at(index)[row]

    def signature(self, addresses: Array) -> Array:
        return addresses["size"]


class Hdf5Pictures(Hdf5Frames):
    """The pictures of `PaddedPictures`, in an array that only HDF5 can read."""

    def decode(
        self,
        file: BinaryIO,
        addresses: Sequence[Address],
        buffers: Sequence[Array | None],
        size: Size,
    ) -> Iterator[Array]:
        for row, buffer in zip(
            super().decode(file, addresses, buffers, size), buffers, strict=True
        ):
            yield decode_picture(bytes(row), self.shape, self.dtype, buffer, is_bgr=True)
