"""A track: one camera's frames in one file, and how a codec turns them into pixels."""

import abc
import contextlib
import dataclasses
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO, TypeAlias, cast

import numpy as np

from rwrl_data.files.locations import Location
from rwrl_data.files.ranges import Piece, RemoteFile
from rwrl_data.support.arrays import Array

# Where one frame is in its track. For a picture these are the offset, the length and the CRC-32C
# of its bytes. Other tracks say what they mean by them.
ADDRESS = np.dtype([("start", "<i8"), ("size", "<u4"), ("checksum", "<u4")])
Address: TypeAlias = tuple[int, int, int]
Size: TypeAlias = tuple[int, int] | None  # A height and a width.

UINT8 = np.dtype(np.uint8)


@dataclasses.dataclass(frozen=True, eq=False)
class Track(abc.ABC):
    """It keeps no file open, so any number of tracks can exist, in any thread or process.

    Attributes:
        source: a pinned file, or the bytes themselves where they can't be read in place.
        codec: its usual name, such as 'jpeg', 'av1' or 'raw'.
        shape, dtype: of a decoded frame.
    """

    source: Location | bytes = dataclasses.field(repr=False)
    codec: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @abc.abstractmethod
    def decode(
        self,
        file: BinaryIO,
        addresses: Sequence[Address],
        buffers: Sequence[Array | None],
        size: Size,
    ) -> Iterator[Array]:
        """Yields each frame's pixels, in the frame's buffer if that saves a copy.

        If there is a `size`, a codec that scales faster than `Resize` does may give that size.
        The addresses ascend. Whatever this raises is a fault of the frame that is due next.
        """

    @property
    def is_remote(self) -> bool:
        return isinstance(self.source, Location) and not self.source.is_local

    def ranges_of(self, addresses: Sequence[Address]) -> Iterable[tuple[int, int]]:
        """The offset and length of each part of the file that `decode` will read."""
        return (address[:2] for address in addresses)

    def group_of(self, address: Address) -> int:
        """Frames that share their decoding have the same group."""
        return address[0]

    def stored_sizes(self, addresses: Array) -> Array:
        """The bytes that each frame takes in the file."""
        return addresses["size"]

    def signature(self, addresses: Array) -> Array:
        """What tells these frames from others without reading them, wherever the file is."""
        return self.stored_sizes(addresses).astype(np.int64) << 32 | addresses["checksum"]

    @contextlib.contextmanager
    def opened(self, fetched: Sequence[Piece] = ()) -> Iterator[BinaryIO]:
        """Raises by the end of the block if the file isn't the one that was indexed.

        A remote file is read from the `fetched` pieces, as far as they go.
        """
        source = self.source
        if isinstance(source, bytes):
            yield io.BytesIO(source)
            return
        if not source.is_local:
            yield cast(BinaryIO, RemoteFile(source, fetched))
            return
        try:
            with io.FileIO(source.path) as file:
                yield file
        except Exception:
            source.verify()  # A change is the better explanation.
            raise
        source.verify()


def read_exactly(file: BinaryIO, start: int, size: int) -> bytes:
    if type(file) is io.FileIO and hasattr(os, "pread"):  # One call, so the GIL is given up once.
        content = os.pread(file.fileno(), size, start)
    else:
        file.seek(start)
        content = file.read(size)
    if len(content) != size:
        raise ValueError("the file is cut short.")
    return content
