"""The backend for NumPy arrays: the compiled loops of _kernel.c where they are built."""

import importlib
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from rwrl_data.store.backend import Backend, Columns, Queues, Rings, Runs, Slabs, aligned, pack_leaf
from rwrl_data.store.gather import Gather
from rwrl_data.support.arrays import Array, ranges
from rwrl_data.support.recycling import recycled_empty

_INTERFACE = 8  # As in _kernel.c.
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

    def draw(self, rng: np.random.Generator, size: int, count: int) -> Array:
        bits = rng.bit_generator
        with bits.lock:
            numbers: Array = compiled.draw(bits, size, count)
        return numbers

    def locate(self, runs: Runs, numbers: Array) -> tuple[Array, Array]:
        return compiled.locate(*runs, numbers)

    def gather(
        self,
        gather: Gather,
        slabs: Slabs,
        rows: tuple[Array, ...],
        masks: Sequence[Array | None] | None = None,
    ) -> list[Array]:
        marked = _with_padding_marked(rows, masks) if masks else rows
        copied = _with_images_allocated(gather, rows) if gather.wide else gather.copied
        arrays: list[Array] = compiled.gather(slabs, marked, copied, gather.copies)
        if gather.uncopied:
            outputs = [gather.outputs[number] for number in gather.uncopied]
            made = self._gather_outputs(outputs, slabs, rows, masks)
            for number, array in zip(gather.uncopied, made, strict=True):
                arrays[number] = array
        return arrays

    def fold(
        self,
        slab: Array,
        rows: Array,
        steps: Array,
        gamma: float,
        successors: Array | None,
        summed: tuple[Columns, ...] = (),
    ) -> tuple[Array, ...]:
        for values, _, _ in summed:
            if values.dtype.char == "e":  # C has no float16.
                return super().fold(slab, rows, steps, gamma, successors, summed)
        return compiled.fold(slab, rows, steps, gamma, successors, summed)

    def discounted_sums(
        self, values: Columns, firsts: Array, lengths: Array, gamma: float
    ) -> Array:
        (slab, start, stop), total = values, lengths.sum()
        if (slab.dtype, slab.shape[1], start, stop) == (np.float32, 2, 0, 1):  # As rewards lie.
            return compiled.discounted_sums(slab, firsts, lengths, gamma, total)[1][:, None]
        sums, pairs = np.empty((total, stop - start), np.float32), np.empty((total, 2), np.float32)
        rows, firsts = ranges(firsts, lengths), lengths.cumsum() - lengths
        for number, column in enumerate(range(start, stop)):
            pairs[:, 0] = slab[rows, column]
            sums[:, number] = compiled.discounted_sums(pairs, firsts, lengths, gamma, total)[1]
        return sums

    def discounted_totals(self, slab: Array, firsts: Array, lengths: Array, gamma: float) -> Array:
        return compiled.discounted_sums(slab, firsts, lengths, gamma, 0)[0]

    def pack(
        self, copies: Gather, slabs: Slabs, rows: tuple[Array, ...], arrays: Sequence[Array]
    ) -> None:
        try:  # Nearly all arrays are plain already, and asking each takes longer than the copy.
            compiled.pack(slabs, rows, tuple(arrays), copies.copies)
        except ValueError:
            compiled.pack(slabs, rows, _all_plain(arrays, copies), copies.copies)
        for number in copies.uncopied:
            pack_leaf(copies.outputs[number], slabs, rows, arrays[number])

    def equal(
        self, copies: Gather, slabs: Slabs, rows: tuple[Array, ...], arrays: Sequence[Array]
    ) -> bool:
        if copies.uncopied:
            return super().equal(copies, slabs, rows, arrays)
        try:
            is_equal: bool = compiled.equal(slabs, rows, tuple(arrays), copies.copies)
        except ValueError:
            is_equal = compiled.equal(slabs, rows, _all_plain(arrays, copies), copies.copies)
        return is_equal

    def advance(self, rings: Rings, chosen: Array) -> Array:
        return compiled.advance(*rings, chosen)

    def append(
        self, rings: Rings, chosen: Array, copies: Gather, slabs: Slabs, arrays: Sequence[Array]
    ) -> None:
        if copies.uncopied:
            return super().append(rings, chosen, copies, slabs, arrays)
        moving, heads = (*rings, chosen), rings.heads.take(chosen)
        try:
            compiled.append(moving, slabs, heads, tuple(arrays), copies.copies)
        except ValueError:
            compiled.append(moving, slabs, heads, _all_plain(arrays, copies), copies.copies)

    def append_queued(
        self,
        rings: Rings,
        queues: Queues,
        copies: Gather,
        links: int,
        slabs: Slabs,
        arrays: list[Array],
    ) -> tuple[list[int], list[int]]:
        if copies.uncopied:
            return super().append_queued(rings, queues, copies, links, slabs, arrays)
        state, lines = (*rings, *queues, slabs), copies.copies
        stopped: tuple[list[int], list[int]]
        try:
            stopped = compiled.append_queued(*state, tuple(arrays), lines, links)
        except ValueError:
            arrays[:] = _all_plain(arrays, copies)  # Once for all calls on these queues.
            stopped = compiled.append_queued(*state, tuple(arrays), lines, links)
        return stopped

    def affine(self, values: Array, shift: Array, factor: Array) -> Array:
        if values.dtype != np.float32 or not values.flags.c_contiguous or not values.flags.aligned:
            values = _plain(values, np.dtype(np.float64))
        return compiled.affine(values, shift, factor)

    def shift(self, images: Array, offsets: Array, rows: Array | None = None) -> Array:
        rows = np.arange(len(offsets), dtype=np.int64)[:, None] if rows is None else rows
        return compiled.shift(_plain(images, images.dtype), offsets, rows)

    def digitize(self, bounds: Array, values: Array, out: Array) -> None:
        compiled.digitize(bounds, _plain(values, bounds.dtype), out)


def _with_images_allocated(gather: Gather, rows: tuple[Array, ...]) -> tuple[Any, ...]:
    copied: list[Any] = list(gather.copied)
    for number in gather.wide:
        at, _, shape, dtype = copied[number]
        copied[number] = recycled_empty((*rows[at].shape, *shape), dtype)
    return tuple(copied)


def _with_padding_marked(rows: Sequence[Array], masks: Sequence[Array | None]) -> tuple[Array, ...]:
    """The rows, with -1 at padding. The kernel writes zeros for that row."""
    pairs = zip(rows, masks, strict=True)
    return tuple(x if mask is None else np.where(aligned(mask, x), x, -1) for x, mask in pairs)


def _all_plain(arrays: Sequence[Array], copies: Gather) -> tuple[Array, ...]:
    return tuple(_plain(x, own.dtype) for x, own in zip(arrays, copies.outputs, strict=True))


def _plain(array: Array, dtype: np.dtype[Any]) -> Array:
    """The array with this dtype, contiguous and aligned, as the kernel needs it."""
    return np.require(array, dtype, ["C_CONTIGUOUS", "ALIGNED"])


host: Backend = KernelBackend() if compiled else Backend()
