"""A remote MP4 file, of which little more than the header is fetched."""

import struct

from rwrl_data.files.locations import Location
from rwrl_data.files.ranges import RemoteFile, fetch
from rwrl_data.support import limits

_OPENING_BYTES = 2**15  # As much as FFmpeg reads at a time.
_MOST_BOXES = 8  # Before the header: the file's type, padding, the packets.
_BOX = struct.Struct(">I4sQ")  # A size of 1 says that the real one follows the name.


class RemoteMp4(RemoteFile):
    """Holds the file's beginning and its box `moov`, which lists the packets.

    Attributes:
        is_blank: reading gives zeros. FFmpeg tells when a packet is shown only by reading it,
            although it takes that from the header.
    """

    def __init__(self, file: Location) -> None:
        [pieces] = fetch([(file, [(0, _OPENING_BYTES)])])
        super().__init__(file, pieces, ahead=_OPENING_BYTES)
        self.is_blank = False
        for _ in range(_MOST_BOXES):
            start = self.tell()
            if len(box := self.read(_BOX.size)) < _BOX.size:
                break
            size, name, large_size = _BOX.unpack(box)
            size = large_size if size == 1 else size
            if name == b"moov" and size <= limits.RECORD_BYTES.value:
                self.seek(start)
                self.keep(size + _OPENING_BYTES)
            if name == b"moov" or size < 8:
                break
            self.seek(start + size)
        self.seek(0)

    def read(self, size: int | None = -1) -> bytes:
        if not self.is_blank:
            return super().read(size)
        left = max(self.size - self.tell(), 0)
        count = left if size is None or size < 0 else min(size, left)
        self.seek(count, 1)
        return bytes(count)
