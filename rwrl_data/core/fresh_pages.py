"""The first write to a page costs as much as decoding its data, so a second core does that."""

import functools
import mmap
from collections.abc import Sequence

import numpy as np

from rwrl_data.core.arrays import Array
from rwrl_data.core.read_ahead import Job, ReadAhead

_PIECE_BYTES = 2**22
_LEAST_BYTES = 8 * _PIECE_BYTES  # Less doesn't repay a thread.


class FreshPages:
    """Touches the blocks' rows from `start` on, a little ahead of their writer.

    A touch overwrites, so a row must not be written before `wait_for` has covered it.
    """

    def __init__(self, blocks: Sequence[Array], start: int) -> None:
        self._blocks = [block for block in blocks if not block.dtype.hasobject]
        row_bytes = max(sum(block[:1].nbytes for block in self._blocks), 1)
        stop = len(blocks[0]) if (len(blocks[0]) - start) * row_bytes >= _LEAST_BYTES else start
        self._starts = range(start, stop, max(_PIECE_BYTES // row_bytes, 1))
        self._pieces: ReadAhead[None] = ReadAhead(threads=1, depth=2)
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
        return functools.partial(_touch, [block[rows] for block in self._blocks])


def _touch(pieces: Sequence[Array]) -> None:
    for piece in pieces:
        piece.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE] = 0
