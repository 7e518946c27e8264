"""Memory for large batches, which is used again once nothing refers to the batch.

The system clears each fresh page before it is written, which is a large part of the cost of
filling it with pixels.
"""

import collections
import contextlib
import math
import weakref
from typing import Any

import numpy as np

from rwrl_data.support.arrays import ALIGNMENT, Array

_LEAST_BYTES = 2**20  # The allocator itself recycles less.
_MOST_IDLE_BYTES = 2**28
_MOST_OF_OTHER_SIZES = 16  # A mixture's parts and its whole batches differ in size.

# A finalizer may run in any thread, at any moment. So there is no lock, only a deque's own steps.
_idle = collections.deque[Array]()


def recycled_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """`np.empty`. A large array is aligned so that TensorFlow takes it over without a copy."""
    size = math.prod(shape) * dtype.itemsize + ALIGNMENT
    if not _LEAST_BYTES <= size <= _MOST_IDLE_BYTES:
        return np.empty(shape, dtype)
    memory = _idle_memory(size)
    # Through a memoryview, every view of the loan refers to the loan rather than to its owner.
    loan = np.frombuffer(memory.data, np.uint8)
    weakref.finalize(loan, _give_back, memory).atexit = False
    return np.ndarray(shape, dtype, loan, -loan.ctypes.data % ALIGNMENT)


def _idle_memory(size: int) -> Array:
    with contextlib.suppress(IndexError):
        for _ in range(len(_idle)):
            if len(memory := _idle.pop()) == size:  # The latest is likeliest to be in the cache.
                return memory
            _idle.appendleft(memory)
        while len(_idle) > _MOST_OF_OTHER_SIZES:
            _idle.popleft()
    return np.empty(size, np.uint8)


def _give_back(memory: Array) -> None:
    _idle.append(memory)
    with contextlib.suppress(IndexError):
        while sum(map(len, _idle.copy())) > _MOST_IDLE_BYTES:
            _idle.popleft()
