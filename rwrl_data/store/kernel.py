"""The backend for NumPy arrays: the compiled loops of _kernel.c where they are built."""

import importlib
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from rwrl_data.store.backend import Backend, aligned, pack_leaf
from rwrl_data.store.gather import FLOAT32, Gather
from rwrl_data.support.arrays import Array

_INTERFACE = 1  # As in _kernel.c.
_SWITCH = "RWRL_DATA_KERNEL"


def _load() -> tuple[Any, str]:
    """The compiled module or None, and words that say which is in use."""
    if os.environ.get(_SWITCH) == "0":
        return None, f"NumPy twins, since {_SWITCH}=0"
    remedy = "Install rwrl_data again with a C compiler on PATH for full speed"
    try:
        module = importlib.import_module(f"{__package__}._kernel")
    except ImportError:
        return None, f"NumPy twins, since the kernel is not built. {remedy}"
    if module.INTERFACE != _INTERFACE:
        return None, f"NumPy twins, since the kernel was built for another version. {remedy}"
    return module, "compiled kernel"


compiled, IN_USE = _load()


class KernelBackend(Backend):
    """Each method gives what its twin in `Backend` does."""

    def search(self, bounds: Array, values: Array) -> Array:
        found = np.empty(values.shape, np.int64)
        compiled.search(bounds, np.ascontiguousarray(values, np.int64), found)
        return found

    def gather(
        self,
        gather: Gather,
        slabs: tuple[Array, ...],
        rows: tuple[Array, ...],
        masks: Sequence[Array | None] | None = None,
    ) -> list[Array]:
        arrays = [np.empty(rows[at].shape + shape, dtype) for at, _, shape, dtype in gather.outputs]
        marked = rows
        if masks:
            marked = tuple(
                x if mask is None else np.where(aligned(mask, x), x, -1)
                for x, mask in zip(rows, masks, strict=True)
            )
        compiled.gather(slabs, marked, tuple(arrays), gather.copies)
        if gather.uncopied:
            outputs = [gather.outputs[number] for number in gather.uncopied]
            made = self._gather_outputs(outputs, slabs, rows, masks)
            for number, array in zip(gather.uncopied, made, strict=True):
                arrays[number] = array
        return arrays

    def fold(
        self, slab: Array, rows: Array, steps: Array, gamma: float, successors: Array | None
    ) -> tuple[Array, Array]:
        reward, discount = np.empty(rows.shape, FLOAT32), np.empty(rows.shape, FLOAT32)
        compiled.fold(slab, successors, rows, steps, gamma, reward, discount)
        return reward, discount

    def discounted_sums(self, slab: Array, firsts: Array, lengths: Array, gamma: float) -> Array:
        sums = np.empty(lengths.sum(), FLOAT32)
        compiled.discounted_sums(slab, firsts, lengths, gamma, np.empty(len(firsts)), sums)
        return sums

    def discounted_totals(self, slab: Array, firsts: Array, lengths: Array, gamma: float) -> Array:
        totals = np.empty(len(firsts))
        compiled.discounted_sums(slab, firsts, lengths, gamma, totals, None)
        return totals

    def pack(
        self, copies: Gather, slabs: tuple[Array, ...], rows: Array, arrays: Sequence[Array]
    ) -> None:
        plain = [_plain(x, output.dtype) for x, output in zip(arrays, copies.outputs, strict=True)]
        compiled.pack(slabs, (rows,), tuple(plain), copies.copies)
        for number in copies.uncopied:
            pack_leaf(copies.outputs[number], slabs, rows, arrays[number])

    def digitize(self, bounds: Array, values: Array, out: Array) -> None:
        compiled.digitize(bounds, _plain(values, bounds.dtype), out)


def _plain(array: Array, dtype: np.dtype[Any]) -> Array:
    """As the kernel needs it: of this dtype, contiguous and aligned."""
    array = np.ascontiguousarray(array, dtype)
    return array if array.flags.aligned else array.copy()


host: Backend = KernelBackend() if compiled else Backend()
