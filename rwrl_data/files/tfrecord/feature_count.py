"""The limit on features, checked on a record's bytes: protobuf would build them all first."""

import itertools
from collections.abc import Iterator

from rwrl_data.support import limits


def check_feature_count(record: bytes) -> None:
    """Hops from feature to feature, and stops at the limit. Stray fields count too."""
    fields = (
        field
        for number, start, stop in _fields(record, 0, len(record))
        for field in itertools.chain([None], _fields(record, start, stop) if number == 1 else ())
    )
    if list(itertools.islice(fields, limits.FEATURES.value + 1, limits.FEATURES.value + 2)):
        raise limits.FEATURES.error("the record")


def _fields(record: bytes, position: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """The number of each field of a message, and the bounds of its content, if it has a length."""
    while position < stop:
        tag, position = _varint(record, position)
        wire_type, length = tag & 7, 0
        if wire_type == 2:
            length, position = _varint(record, position)
        elif wire_type == 0:
            _, position = _varint(record, position)
        elif wire_type in (1, 5):
            position += 8 if wire_type == 1 else 4
        else:
            raise ValueError(f"a field has the wire type {wire_type}")
        yield tag >> 3, position, position + length
        position += length


def _varint(record: bytes, position: int) -> tuple[int, int]:
    """The number at `position`, and the position after it."""
    value = 0
    for index, byte in enumerate(record[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise ValueError("a number doesn't end")
