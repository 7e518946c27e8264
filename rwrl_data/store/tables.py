"""Tables on disk, which several processes write in pieces, and which are then joined and mapped.

A table is a vector of one dtype. A field that has another table's name is a position in that table.
A writer counts those from the start of its own part, and joining shifts them.
"""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rwrl_data.store.allocation import map_file
from rwrl_data.support.arrays import ALIGNMENT, Array
from rwrl_data.support.errors import DataError

Schema: TypeAlias = Mapping[str, np.dtype[Any]]  # Each table's dtype.

_LEAST_PIECE_BYTES = 2**21
_BYTES_A_TASK = 2**28


class Piece(NamedTuple):
    """A file with some rows of each table, in the schema's order."""

    name: str
    counts: list[int]


class Extent(NamedTuple):
    """Where a joined table is."""

    file: str
    start: int  # In bytes.
    rows: int


class TableWriter:
    """Writes one part's rows. `new_file` gives the path for a file's name."""

    def __init__(self, schema: Schema, new_file: Callable[[str], str]) -> None:
        self._schema, self._new_file = schema, new_file
        self._counts, self._flushed = dict.fromkeys(schema, 0), dict.fromkeys(schema, 0)
        self._pending: dict[str, list[Any]] = {name: [] for name in schema}
        self._pending_bytes = 0
        self.pieces: list[Piece] = []

    def append(self, table: str, rows: Array | bytes) -> int:
        """Returns the position of the first row."""
        content = rows if isinstance(rows, bytes) else rows.ravel().view(np.uint8)
        self._pending[table].append(content)
        self._pending_bytes += len(content)
        start = self._counts[table]
        self._counts[table] += len(content) // self._schema[table].itemsize
        return start

    def append_row(self, table: str, *fields: Any) -> int:
        return self.append(table, np.array(fields, self._schema[table]).tobytes())

    def flush(self, is_last: bool = False) -> None:
        if self._pending_bytes < (1 if is_last else _LEAST_PIECE_BYTES):
            return
        name = f"rows{len(self.pieces)}"
        with open(self._new_file(name), "wb") as file:
            for contents in self._pending.values():
                file.writelines(contents)
                contents.clear()
        self.pieces.append(Piece(name, [x - self._flushed[n] for n, x in self._counts.items()]))
        self._flushed, self._pending_bytes = dict(self._counts), 0


class _Move(NamedTuple):
    """One piece's way into the joined tables. The arrays have a value for each table."""

    path: str
    counts: Array
    positions: Array
    shifts: Array  # The positions of its part's first rows.


def joining(
    folder: Path, schema: Schema, files: Sequence[str], parts: Sequence[Sequence[Piece]]
) -> tuple[dict[str, Extent], list[Callable[[], None]]]:
    """Makes the joined tables' files beside the pieces, and returns the tasks that fill them.

    Tasks may run in any process, at once, twice, or again after a kill. Each deletes its pieces, so
    joining takes little more disk than the result.

    Args:
        files: for each table, the name of its file. Tables may share one.
    """
    moves, positions = [], np.zeros(len(schema), np.int64)
    for pieces in parts:
        shifts = positions
        for name, counts in pieces:
            moves.append(_Move(str(folder / name), np.array(counts), positions, shifts))
            positions = positions + counts
    extents, sizes = {}, dict.fromkeys(files, 0)
    for (name, dtype), file, rows in zip(schema.items(), files, positions.tolist(), strict=True):
        extents[name] = Extent(file, sizes[file] + -sizes[file] % ALIGNMENT, rows)
        sizes[file] = extents[name].start + rows * dtype.itemsize
    has_begun = any(os.path.exists(_receipt_of(move)) for move in moves)
    for file, size in sizes.items():
        with open(folder / file, "ab") as joined:
            if has_begun and joined.tell() != size:
                raise _cut_short(folder / file)
            joined.truncate(size)
    item_sizes = np.array([dtype.itemsize for dtype in schema.values()])
    by_task: dict[int, list[_Move]] = {}
    for move in moves:
        by_task.setdefault(move.positions @ item_sizes // _BYTES_A_TASK, []).append(move)
    return extents, [functools.partial(_join, folder, schema, extents, x) for x in by_task.values()]


def _join(folder: Path, schema: Schema, extents: Mapping[str, Extent], moves: list[_Move]) -> None:
    with contextlib.ExitStack() as stack:
        names = {extent.file for extent in extents.values()}
        files = {name: stack.enter_context(open(folder / name, "r+b")) for name in names}
        for move in moves:
            for table, position, rows in _shifted_rows(move, schema):
                file = files[extents[table].file]
                file.seek(extents[table].start + position * rows.itemsize)
                file.write(rows.view(np.uint8).data)
        for file in files.values():
            file.flush()
            os.fsync(file.fileno())
    for move in moves:
        Path(_receipt_of(move)).touch()
        Path(move.path).unlink(missing_ok=True)


def _shifted_rows(move: _Move, schema: Schema) -> Iterator[tuple[str, int, Array]]:
    shifts = dict(zip(schema, move.shifts.tolist(), strict=True))
    try:
        with open(move.path, "rb") as file:
            for table, count, position in zip(schema, move.counts, move.positions, strict=True):
                rows = np.empty(count, schema[table])
                if file.readinto(rows.view(np.uint8).data) != rows.nbytes:
                    raise _cut_short(move.path)
                for field in shifts.keys() & (rows.dtype.names or ()):
                    rows[field] += shifts[field]
                yield table, int(position), rows
    except FileNotFoundError:
        if not os.path.exists(_receipt_of(move)):
            raise _cut_short(move.path) from None


def _receipt_of(move: _Move) -> str:
    """An empty file which says that the piece is in the joined tables."""
    return f"{move.path}.joined"


def _cut_short(path: object) -> DataError:
    return DataError(f"{path} was cut short while in use. Open the dataset again.")


class Tables:
    """Joined tables. They stay readable if their folder is removed or replaced.

    Raises:
        OSError, ValueError: a file is missing, or not whole.
    """

    def __init__(self, folder: Path, schema: Schema, extents: Mapping[str, Extent]) -> None:
        self._folder, self._schema, self._extents = folder, schema, extents
        self._descriptors: dict[str, int] = {}  # By the file's name.
        self._maps: dict[str, Array] = {}
        self._seeking = threading.Lock()
        weakref.finalize(self, _close, self._descriptors)
        sizes = {x.file: x.start + x.rows * schema[name].itemsize for name, x in extents.items()}
        for name, size in sizes.items():
            flags = os.O_RDONLY | getattr(os, "O_BINARY", 0)
            self._descriptors[name] = os.open(folder / name, flags)
            if os.fstat(self._descriptors[name]).st_size != size:
                raise ValueError(f"{folder} is cut short.")

    def rows_of(self, table: str) -> int:
        return self._extents[table].rows

    def mapped(self, table: str) -> Array:
        """All rows, in pages that processes share."""
        (file, start, rows), dtype = self._extents[table], self._schema[table]
        if file not in self._maps:
            self._maps[file] = map_file(self._descriptors[file])
        return self._maps[file][start : start + rows * dtype.itemsize].view(dtype)

    def read(self, table: str, start: int, count: int) -> Array:
        """A copy of some rows. Unlike a map, it leaves no pages in the process."""
        rows, extent = np.empty(count, self._schema[table]), self._extents[table]
        file, left = self._descriptors[extent.file], rows.view(np.uint8).data
        position = extent.start + start * rows.itemsize
        while len(left):
            if hasattr(os, "preadv"):  # A forked child would share the position of a seek.
                size = os.preadv(file, [left], position)
            else:
                with self._seeking, open(file, "rb", buffering=0, closefd=False) as stream:
                    stream.seek(position)
                    size = stream.readinto(left)
            if not size:
                raise _cut_short(self._folder)
            left, position = left[size:], position + size
        return rows


def _close(descriptors: dict[str, int]) -> None:
    for descriptor in descriptors.values():
        os.close(descriptor)
