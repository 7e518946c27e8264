"""TFRecord framing: a length, its checksum, the record, its checksum."""

import contextlib
import gzip
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple, TypeVar, cast

import google_crc32c

from rwrl_data.files.locations import Location
from rwrl_data.support import limits
from rwrl_data.support.errors import DataError, record_place

_Result = TypeVar("_Result")

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")

FRAME_BYTES = _HEADER.size + _FOOTER.size

_MAX_RECORD_BYTES = 2**31 - 1  # Protobuf's own limit.
_REFETCH = "Fetch or copy the file again."


class Origin(NamedTuple):
    """Where a record's bytes lie, in a file that they can be read from in place."""

    file: Location
    offset: int

    @classmethod
    def of(cls, file: Location, is_gzipped: bool, frame_start: int) -> "Origin | None":
        return None if is_gzipped else cls(file, frame_start + _HEADER.size)


def write_record(file: BinaryIO, record: bytes) -> bytes:
    """Returns the record's checksum."""
    limits.RECORD_BYTES.check(len(record), "Can't save an episode: its record")
    length = len(record).to_bytes(8, "little")
    file.write(_HEADER.pack(len(record), _checksum(length)))
    file.write(record)
    file.write(footer := _FOOTER.pack(_checksum(record)))
    return footer


def unframed(framed: memoryview, checksum: int) -> bytes | None:
    """The record in these bytes of a file, if it is sound and has this checksum."""
    record = bytes(framed[_HEADER.size : -_FOOTER.size])
    return record if _checksum(record) == checksum else None


class RecordFile(contextlib.ExitStack):
    """An open shard, plain or gzipped. Iterating gives its records, both checksums verified."""

    def __init__(self, location: Location, **open_options: Any) -> None:
        super().__init__()
        self._location, self.name, self.size = location, str(location), location.size()
        self.number = 0  # Of the next record.
        self.is_broken = False  # Whether the rest of the file can't be read.
        self._most_bytes = limits.RECORD_BYTES.value
        self._raw = self._stream = self.enter_context(location.open(**open_options))
        try:
            self._opening = self._raw.read(64)
            self._raw.seek(0)
        except BaseException:
            self.close()
            raise
        # A plain record's length may begin with gzip's two magic bytes.
        self.gzipped = self._opening.startswith(b"\x1f\x8b") and not _is_header(self._opening)
        if self.gzipped:
            self._stream = cast(BinaryIO, self.enter_context(gzip.GzipFile(fileobj=self._raw)))

    def __iter__(self) -> Iterator[bytes]:
        return self.records(_raise)

    def records(self, on_fault: Callable[[DataError], None]) -> Iterator[bytes]:
        """The sound records. Past a damaged one it goes on, unless the framing itself is broken."""
        while True:
            try:
                length = self._read_length()
                if length is None:
                    return
                record = self._read(length, "record")
                [checksum] = _FOOTER.unpack(self._read(_FOOTER.size, "checksum"))
            except DataError as error:
                self.is_broken = True
                on_fault(error)
                return
            self.checksum = checksum  # Of the latest record.
            is_sound = checksum == _checksum(record)
            if not is_sound:
                on_fault(
                    self._error(f"the record's checksum is wrong, so it is damaged. {_REFETCH}")
                )
            self.number += 1
            if is_sound:
                yield record

    @property
    def bytes_read(self) -> int:
        """How far into the file, as stored, reading has come."""
        return self._raw.tell()

    def origin_of(self, record: bytes) -> Origin | None:
        """For the record that was read last."""
        return Origin.of(self._location, self.gzipped, self.bytes_read - len(record) - FRAME_BYTES)

    def begins_with_a_record(self) -> bool:
        return self.gzipped or _is_header(self._opening)

    def skip(self) -> tuple[int, int] | None:
        """Passes over a record, unverified. Returns its length and checksum; None at the end."""
        length = self._read_length()
        if length is None:
            return None
        self._guarded(self._stream.seek, length, 1)
        [checksum] = _FOOTER.unpack(self._read(_FOOTER.size, "checksum"))
        self.number += 1
        return length, checksum

    def seek(self, number: int, content_before: int) -> None:
        """Seeks to a record, given the total length of the earlier records' content."""
        self._guarded(self._stream.seek, content_before + number * FRAME_BYTES)
        self.number = number

    def skip_to_end(self) -> int:
        """The number of records in the file, by their headers."""
        while self.skip() is not None:
            pass
        return self.number

    def _read_length(self) -> int | None:
        header = self._guarded(self._stream.read, _HEADER.size)
        if not header:
            return None
        if not _is_header(header):
            raise self._error(self._why_no_header(header))
        length: int = _HEADER.unpack(header)[0]
        left = self.size - self._raw.tell()
        if not self.gzipped and length + _FOOTER.size > left:
            raise self._error(
                f"the record's length is given as {length:,} bytes, but only {left:,} follow, "
                f"so the file is cut short or damaged. {_REFETCH}"
            )
        if length > self._most_bytes:  # Before any of it is read or inflated.
            subject = f"{record_place(self.name, self.number)}: the record"
            raise limits.RECORD_BYTES.error(subject, f"{length:,}")
        if length > _MAX_RECORD_BYTES:
            raise self._error(f"the record's length of {length:,} bytes is impossible. {_REFETCH}")
        return length

    def _read(self, count: int, part: str) -> bytes:
        content = self._guarded(self._stream.read, count)
        if len(content) < count:
            raise self._error(f"the file is cut short within the {part}. {_REFETCH}")
        return content

    def _guarded(self, operation: Callable[..., _Result], *arguments: int) -> _Result:
        try:
            return operation(*arguments)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise self._error(
                f"the gzip data is cut short or damaged ({error}). {_REFETCH}"
            ) from None

    def _why_no_header(self, header: bytes) -> str:
        if self.number == 0 and self._opening.startswith(b"version https://git-lfs"):
            return "this is a Git LFS pointer, not a shard. Run `git lfs pull`."
        if self.number == 0 and self._opening.lstrip().lower().startswith((b"<!", b"<h", b"<?xml")):
            return "this is an HTML or XML page, not a shard. Download the shard itself."
        if len(header) < _HEADER.size:
            return f"the file is cut short within the record's header. {_REFETCH}"
        other = "is no TFRecord file or " if self.number == 0 else ""
        return (
            f"the checksum of the record's length is wrong, so this {other}is damaged. {_REFETCH}"
        )

    def _error(self, cause: str) -> DataError:
        return DataError(f"{record_place(self.name, self.number)}: {cause}")


def _raise(error: DataError) -> None:
    raise error


def _is_header(content: bytes) -> bool:
    return len(content) >= _HEADER.size and _HEADER.unpack_from(content)[1] == _checksum(
        content[:8]
    )


def _checksum(content: bytes) -> int:
    crc: int = google_crc32c.value(content)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF
