"""Batches from a view, in a true shuffle, with exact resume."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from rwrl_data.core import nests
from rwrl_data.core.arrays import Array
from rwrl_data.core.nests import Nest
from rwrl_data.loading.order import Order
from rwrl_data.loading.state import check_state
from rwrl_data.views.view import Sample, View

# Several batches are read at once, to spread Python's cost; this much still fits the cache.
_CHUNK_BYTES = 640_000


def batches(
    view: View[Sample],
    batch_size: int,
    *,
    seed: int | None = 0,
    shuffle: bool = True,
    epochs: int | None = None,
    shard: tuple[int, int] = (0, 1),
    drop_remainder: bool = False,
) -> "Batches[Sample]":
    """An iterator of batches. Each epoch is a fresh permutation of all the reader's samples.

    Args:
        view: from `transitions` or `windows`.
        batch_size: samples in each of this reader's batches. A batch may span two epochs.
        seed: with the epoch, it fixes the order. None draws one.
        shuffle: False gives time order.
        epochs: how often each sample comes, the last batch short. None is endless.
        shard: (i, n) gives reader i of n every n-th sample, whatever the seeds.
        drop_remainder: only full batches, and equally many for every reader.
    """
    if not isinstance(view, View):
        raise TypeError(
            f"Expected a view, not a {type(view).__name__}. "
            "Make one with rd.transitions(episodes) or rd.windows(episodes, length)."
        )
    order = Order.checked(batch_size, seed, shuffle, epochs, shard, drop_remainder)
    return Batches(view, order, drawn_seed=seed is None)


class Batches(Iterator[Sample]):
    """See `batches`."""

    _ready: Iterator[Sample]

    def __init__(self, view: View[Sample], order: Order, drawn_seed: bool) -> None:
        self._view, self._order, self._drawn_seed = view, order, drawn_seed
        reader, readers = order.shard
        self._share = len(range(reader, len(view), readers))
        order.refuse_empty_share(self._share, "samples")
        self._end = None if order.epochs is None else self._share * order.epochs
        if order.epochs is not None and order.drop_remainder:
            least = len(view) // readers * order.epochs
            self._end = least - least % order.batch_size
        self._chunk = batches_per_chunk(view, order.batch_size) * order.batch_size
        self._seek(0)

    def __next__(self) -> Sample:
        batch = next(self._ready, None)
        if batch is None:
            self._ready = self._read_chunk()
            batch = next(self._ready)
        self._delivered += 1
        return batch

    def get_state(self) -> dict[str, Any]:
        """The position, as a small JSON-safe dict. The first call reads the data for a digest."""
        return {**self._order.identity(), **self._view.identity(), "batches": self._delivered}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Goes on from a saved position. A state of other data or options is refused."""
        order = self._order
        if self._drawn_seed and isinstance(state, Mapping) and type(state.get("seed")) is int:
            order = dataclasses.replace(order, seed=state["seed"])
        [delivered] = check_state(
            state, {**order.identity(), **self._view.identity()}, ("batches",)
        )
        self._order = order
        self._seek(delivered)

    def _seek(self, delivered: int) -> None:
        self._delivered = delivered
        self._ready = iter(())
        self._epoch: tuple[int, Array] | None = None

    def _read_chunk(self) -> Iterator[Sample]:
        size = self._order.batch_size
        start = self._delivered * size
        count = self._chunk if self._end is None else min(self._chunk, self._end - start)
        if count <= 0:
            return iter(())
        if count > size:
            count -= count % size
        return iter(split(self._view.read(self._indices(start, count)), max(count // size, 1)))

    def _indices(self, start: int, count: int) -> Array:
        parts = []
        while count:
            epoch, position = divmod(start, self._share)
            parts.append(self._epoch_order(epoch)[position : position + count])
            start, count = start + len(parts[-1]), count - len(parts[-1])
        indices = parts[0] if len(parts) == 1 else np.concatenate(parts)
        reader, readers = self._order.shard
        return indices if readers == 1 else indices * readers + reader

    def _epoch_order(self, epoch: int) -> Array:
        if self._epoch is None or self._epoch[0] != epoch:
            self._epoch = None  # Frees the old order before the new one is made.
            self._epoch = epoch, self._order.permutation(self._share, epoch)
        return self._epoch[1]


def batches_per_chunk(view: View[Any], batch_size: int) -> int:
    """How many batches to read in one go."""
    sizes: list[int] = []
    no_samples = view.read(np.empty(0, np.intp))
    nests.map_leaves(lambda x: sizes.append(x.itemsize * int(np.prod(x.shape[1:]))), no_samples)
    return max(1, _CHUNK_BYTES // (max(sum(sizes), 64) * batch_size))


def split(chunk: Nest, parts: int) -> Iterable[Nest]:
    """A batch as `parts` equal ones, without a copy."""
    if parts == 1:
        return [chunk]
    if isinstance(chunk, np.ndarray):
        return chunk.reshape(parts, len(chunk) // parts, *chunk.shape[1:])
    if not chunk:
        return itertools.repeat(chunk, parts)
    if isinstance(chunk, dict):
        values = zip(*(split(value, parts) for value in chunk.values()), strict=True)
        return [dict(zip(chunk, row, strict=True)) for row in values]
    fields = zip(*(split(field, parts) for field in chunk), strict=True)
    return list(map(getattr(chunk, "_make", tuple), fields))
