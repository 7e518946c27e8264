"""Arrow and Parquet files as tables. The size that they claim is checked before they are read."""

import os
import struct
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np

from rwrl_data.files.container import check_expansion
from rwrl_data.support import limits
from rwrl_data.support.arrays import Array, as_array

_ARROW_MAGIC_BYTES = 8
_MOST_BATCH_ROWS = 2**16
_RECORD_BATCH_HEADER, _BUFFERS, _COMPRESSION = 2, 2, 3  # Fields of Arrow's Message.fbs.


def read_arrow(stream: BinaryIO, name: str, is_wanted: Callable[[str], bool]) -> Any:
    import pyarrow

    check = _size_check(stream, name)
    content = pyarrow.py_buffer(stream.read())
    pyarrow.ipc.open_file(content)  # It finds the footer, which a file that is cut short lacks.
    # The messages are both measured and read in their order, so a footer can't point to others.
    messages = content[_ARROW_MAGIC_BYTES:]
    check(sum(map(_inflated_size, pyarrow.ipc.MessageReader.open_stream(messages))))
    table = pyarrow.ipc.open_stream(messages).read_all()
    check(len(table) * _row_bytes(table.schema, name))  # Nulls take no room until they are used.
    return table.select([key for key in table.column_names if is_wanted(key)])


def read_parquet(stream: BinaryIO, name: str, is_wanted: Callable[[str], bool]) -> Any:
    import pyarrow.parquet

    check = _size_check(stream, name)
    file = pyarrow.parquet.ParquetFile(stream, pre_buffer=False)  # Its thread can abort an exit.
    groups = [file.metadata.row_group(number) for number in range(file.metadata.num_row_groups)]
    check(sum(group.num_rows for group in groups) * _row_bytes(file.schema_arrow, name))
    chunks = [group.column(number) for group in groups for number in range(group.num_columns)]
    check(sum(max(chunk.total_uncompressed_size, chunk.num_values) for chunk in chunks))
    # A dictionary may repeat one long text in every row, which only reading shows.
    texts = [x.total_uncompressed_size for x in chunks if x.physical_type == "BYTE_ARRAY"]
    rows = min(max(limits.RECORD_BYTES.value // max([*texts, 1]), 1), _MOST_BATCH_ROWS)
    keys = [key for key in file.schema_arrow.names if is_wanted(key)]
    batches, size = [], 0
    for batch in file.iter_batches(rows, columns=keys, use_threads=False):
        batches.append(batch)
        size += batch.nbytes
        check(size)
    return pyarrow.Table.from_batches(batches, pyarrow.schema(map(file.schema_arrow.field, keys)))


def to_array(values: Any, name: str) -> Array:
    """A column of numbers, text or equally long lists. Any other raises."""
    import pyarrow

    kinds = pyarrow.types
    values = getattr(values, "storage", values)  # Of an extension type.
    if values.null_count:
        raise ValueError("A part of a row is missing.")
    if kinds.is_fixed_size_list(values.type):
        items = to_array(values.flatten(), name)
        return items.reshape(len(values), values.type.list_size, *items.shape[1:])
    if kinds.is_list(values.type) or kinds.is_large_list(values.type):
        [length] = np.unique(values.value_lengths())
        items = to_array(values.flatten(), name)
        return items.reshape(len(values), length, *items.shape[1:])
    return as_array(values.to_numpy(zero_copy_only=False), name)


def _size_check(stream: BinaryIO, name: str) -> Callable[[int], None]:
    """Returns a check of the table's claimed size in memory, and rewinds the stream."""
    file_bytes = stream.seek(0, os.SEEK_END)
    stream.seek(0)
    limits.RECORD_BYTES.check(file_bytes, name)

    def check(claimed: int) -> None:
        limits.RECORD_BYTES.check(claimed, f"{name}, once it is read,")
        check_expansion(name, claimed, file_bytes)

    return check


def _row_bytes(schema: Any, name: str) -> int:
    widths = [width for field in schema for width in _leaf_bytes(field.type)]
    limits.FEATURES.check(len(widths), name)
    return sum(widths)


def _leaf_bytes(kind: Any) -> Iterator[int]:
    """The least that a row takes, for each leaf."""
    import pyarrow

    if pyarrow.types.is_struct(kind):
        for field in kind:
            yield from _leaf_bytes(field.type)
    elif pyarrow.types.is_fixed_size_list(kind):
        yield from (kind.list_size * width for width in _leaf_bytes(kind.value_type))
    else:
        is_number = pyarrow.types.is_primitive(kind) and not pyarrow.types.is_null(kind)
        yield max(kind.bit_width // 8, 1) if is_number else 8


def _inflated_size(message: Any) -> int:
    """The decompressed size, which PyArrow doesn't report. Each buffer starts with it, or -1."""
    if message.type == "schema":
        return 0
    if message.type != "record batch":
        raise ValueError(f"it holds a {message.type}, which is not read.")
    header, body = message.metadata.to_pybytes(), message.body
    batch = _child(header, struct.unpack_from("<I", header)[0], _RECORD_BATCH_HEADER)
    if not _child(header, batch, _COMPRESSION):
        return int(body.size) if body else 0
    start = _child(header, batch, _BUFFERS)
    [count] = struct.unpack_from("<I", header, start)
    buffers = struct.iter_unpack("<qq", header[start + 4 : start + 4 + 16 * count])
    return sum(max(struct.unpack_from("<q", body, at)[0], size) for at, size in buffers if size)


def _child(flatbuffer: bytes, table: int, field: int) -> int:
    """Where the table's field points to, or 0 if it is absent."""
    index = table - struct.unpack_from("<i", flatbuffer, table)[0]
    slot = 4 + 2 * field
    if slot >= struct.unpack_from("<H", flatbuffer, index)[0]:
        return 0
    [offset] = struct.unpack_from("<H", flatbuffer, index + slot)
    return offset and int(table + offset + struct.unpack_from("<I", flatbuffer, table + offset)[0])
