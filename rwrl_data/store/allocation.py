"""Memory for slabs."""

import contextlib
import functools
import mmap
import os
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from rwrl_data.store.layout import Layout
from rwrl_data.support.arrays import ALIGNMENT, TEXT, Array
from rwrl_data.support.threads import Job, ReadAhead

_PIECE_BYTES = 2**22
_LEAST_BYTES = 8 * _PIECE_BYTES  # Less doesn't repay a thread.
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # Python names this flag only from 3.13.


def allocate(layout: Layout, rows: int) -> tuple[Array, ...]:
    """Slabs of `rows` rows. Pages that are never written take no memory."""
    return SlabMemory(layout, rows).slabs


def reserve(shape: tuple[int, ...], dtype: np.dtype[Any], dense_rows: int) -> Array:
    """Zeros of which only the first `dense_rows` are likely to be written.

    It may be larger than the machine's memory, which `np.zeros` would refuse, and which its huge
    pages would soon fill.
    """
    size = int(np.prod(shape, dtype=object)) * dtype.itemsize
    if dtype == TEXT or size < 16 * mmap.PAGESIZE or sys.platform == "win32":
        return np.zeros(shape, dtype)
    try:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    except (OSError, OverflowError) as error:
        raise MemoryError(
            f"{size / 2**30:,.0f} GiB of address space can't be reserved. Lower the capacity."
        ) from error
    # As NumPy does: with small pages, random reads are far slower.
    if sys.platform == "linux" and dense_rows:
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE, 0, size // shape[0] * dense_rows)
    return np.frombuffer(pages, dtype).reshape(shape)


def map_file(descriptor: int) -> Array:
    """The file's bytes, whose pages all processes share. It may be larger than memory.

    Nothing writes to the map, but TensorFlow shares only writable memory. So it is a private,
    writable one, unless `ulimit -d`, which counts those, forbids that.
    """
    if not os.fstat(descriptor).st_size:
        return np.empty(0, np.uint8)
    try:
        if sys.platform == "win32":
            pages = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
        else:
            pages = mmap.mmap(descriptor, 0, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    except OSError:
        pages = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
    return np.frombuffer(pages, np.uint8)


class SlabMemory:
    """Slabs that can grow and shrink in place, as long as their writer alone refers to them."""

    def __init__(self, layout: Layout, rows: int) -> None:
        self._layout, self.rows = layout, rows
        self._owners = [np.empty(size, dtype) for size, dtype in self._sizes(rows)]
        self._loans: list[weakref.ref[Array]] = []
        self.slabs = self._slabs_in(self._owners, rows)

    def resize(self, rows: int) -> None:
        """Keeps the content. Earlier `slabs` are not to be used again."""
        kept, self.slabs, self.rows = min(rows, self.rows), (), rows
        new_sizes = (size for size, _ in self._sizes(rows))
        for owner, size, width in zip(self._owners, new_sizes, self._layout.widths, strict=True):
            old, count = _first_aligned(owner), kept * width
            owner.resize(size, refcheck=False)
            if (new := _first_aligned(owner)) != old:
                owner[new : new + count] = owner[old : old + count]
        self.slabs = self._slabs_in(self._owners, rows)

    def lend(self, rows: int) -> tuple[Array, ...]:
        """The first rows, for readers. Nothing is to be resized or written while `is_lent`."""
        # Through a memoryview, every view of a loan refers to the loan rather than to its owner.
        loans = [x if x.dtype == TEXT else np.frombuffer(x.data, x.dtype) for x in self._owners]
        self._loans = [weakref.ref(loan) for loan in loans]
        return self._slabs_in(loans, rows)

    def is_lent(self) -> bool:
        """Whether a reader may still hold a slab. Text slabs always count as lent."""
        return any(loan() is not None for loan in self._loans)

    def _sizes(self, rows: int) -> list[tuple[int, np.dtype[Any]]]:
        pairs = zip(self._layout.widths, self._layout.dtypes, strict=True)
        return [(rows * width + ALIGNMENT // dtype.itemsize, dtype) for width, dtype in pairs]

    def _slabs_in(self, vectors: Sequence[Array], rows: int) -> tuple[Array, ...]:
        return tuple(
            vector[_first_aligned(vector) :][: rows * width].reshape(rows, width)
            for vector, width in zip(vectors, self._layout.widths, strict=True)
        )


def _first_aligned(vector: Array) -> int:
    return 0 if vector.dtype == TEXT else -vector.ctypes.data % ALIGNMENT // vector.itemsize


class FreshPages:
    """Touches the slabs' rows from `start` on, a little ahead of their writer.

    The first write to a page costs as much as decoding its data, so a second core does that.
    A touch overwrites, so a row must not be written before `wait_for` has covered it.
    """

    def __init__(self, slabs: Sequence[Array], start: int) -> None:
        self._slabs = [slab for slab in slabs if not slab.dtype.hasobject]
        row_bytes = max(sum(slab[:1].nbytes for slab in self._slabs), 1)
        stop = len(slabs[0]) if (len(slabs[0]) - start) * row_bytes >= _LEAST_BYTES else start
        self._starts = range(start, stop, max(_PIECE_BYTES // row_bytes, 1))
        self._pieces: ReadAhead[None] = ReadAhead(threads=1, depth=4)
        self._touched = 0

    def wait_for(self, rows: int) -> None:
        """Returns once the thread is done with the rows before `rows`."""
        while self._touched < len(self._starts) and self._starts[self._touched] < rows:
            self._pieces.result(self._touched, self._job)
            self._touched += 1

    def close(self) -> None:
        self._pieces.close()

    def _job(self, number: int) -> Job[None] | None:
        if number >= len(self._starts):
            return None
        rows = slice(self._starts[number], self._starts[number] + self._starts.step)
        return functools.partial(_touch, [slab[rows] for slab in self._slabs])


def _touch(pieces: Sequence[Array]) -> None:
    for piece in pieces:
        piece.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE] = 0
