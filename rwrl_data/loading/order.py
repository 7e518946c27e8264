"""Which indices come next."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rwrl_data.support.arguments import (
    batch_shape,
    flag,
    optional_whole_number,
    reader_share,
    seed_or_drawn,
    settle,
    whole_number,
)
from rwrl_data.support.arrays import Array, offsets
from rwrl_data.support.ranks import part_of

# Change this whenever a seed would give another order, so that older states are refused.
ALGORITHM = "pcg64-sort-1"
DRAWS = 2**32 - 1  # In a key of `entropy`, it sets the seeds of draws apart from those of epochs.
_SECTION_BITS, _KEYS_AT_ONCE = 5, 2**16


@dataclasses.dataclass(frozen=True)
class Order:
    """The options that decide the order, the same on every path. See `rd.batches`."""

    batch_size: int  # All of a batch's samples: a·b for the shape (a, b).
    seed: int | None = 0  # After checking, never None.
    shuffle: bool = True
    epochs: int | None = None
    shard: tuple[int, int] = (0, 1)
    drop_remainder: bool = False
    is_seed_drawn: bool = False
    minibatch_size: int | None = None  # b of the shape (a, b). None if a batch has one axis.

    @classmethod
    def of(cls, batch_size: object, *arguments: Any, **options: Any) -> "Order":
        """The constructor, for a `batch_size` that may be a pair."""
        shape = batch_shape(batch_size)
        order = cls(math.prod(shape), *arguments, **options)
        return order if len(shape) == 1 else dataclasses.replace(order, minibatch_size=shape[1])

    def __post_init__(self) -> None:
        settle(
            self,
            batch_size=whole_number("batch_size", self.batch_size),
            is_seed_drawn=self.is_seed_drawn or self.seed is None,
            seed=seed_or_drawn(self.seed),
            shuffle=flag("shuffle", self.shuffle),
            epochs=optional_whole_number("epochs", self.epochs, minimum=0),
            shard=reader_share(self.shard),
            drop_remainder=flag("drop_remainder", self.drop_remainder),
        )

    def shape_of(self, rows: int) -> tuple[int, ...]:
        """The leading axes of a batch with so many samples. A short one has fewer minibatches."""
        if self.minibatch_size is None:
            return (rows,)
        return max(rows // self.minibatch_size, 1), min(rows, self.minibatch_size)

    def leftover(self, rows: int) -> int:
        """How many of a run's samples fill no minibatch. They come last, as a batch by itself."""
        return rows % self.minibatch_size if self.minibatch_size else 0

    def identity(self) -> dict[str, Any]:
        """What a saved state must agree with."""
        shape = self.shape_of(self.batch_size)
        return {
            "algorithm": ALGORITHM,
            "batch_size": list(shape) if self.minibatch_size else self.batch_size,
            "seed": self.seed,
            "shuffle": self.shuffle,
            "epochs": self.epochs,
            "shard": list(self.shard),
            "drop_remainder": self.drop_remainder,
        }

    def resuming(self, state: object) -> "Order":
        """With the seed of a saved state, if this order drew its own."""
        seed = state.get("seed") if isinstance(state, Mapping) else None
        is_taken = self.is_seed_drawn and type(seed) is int and seed >= 0
        return dataclasses.replace(self, seed=seed) if is_taken else self

    def part(self, part: int, parts: int) -> "Order":
        """For one of several readers that divide this one's share."""
        return dataclasses.replace(self, shard=part_of(self.shard, part, parts))

    def entropy(self, *key: int) -> np.random.SeedSequence:
        return np.random.SeedSequence(self.seed, spawn_key=(self.shard[0], *key))

    def permutation(self, size: int, *key: int) -> Array:
        """An order of range(size) for this reader, keyed by the seed and `key`."""
        if not self.shuffle:
            return np.arange(size)
        # Sorting random keys beats a shuffle's scattered swaps, and rests only on PCG64's raw
        # stream, which NumPy keeps stable. The low bits carry the index, so no two keys tie.
        keys: Array = np.random.PCG64(self.entropy(*key)).random_raw(size)
        return _sorted_by(keys, np.arange(size, dtype=np.min_scalar_type(size)), size)

    def fractions(self, start: int, count: int) -> Array:
        """This reader's uniform numbers in [0, 1), from number `start` on."""
        return np.random.Generator(np.random.PCG64(self.entropy()).advance(start)).random(count)

    def refuse_empty_share(self, size: int, noun: str) -> None:
        """An endless run needs something to repeat."""
        if size == 0 and self.epochs is None:
            reader, readers = self.shard
            who = f"Reader {reader} of {readers} has" if readers > 1 else "There are"
            raise ValueError(f"{who} no {noun}, so an endless run can't give a batch.")


class LazyPermutation:
    """A shuffling `order.permutation(size, *key)`, of which one section at a time is sorted.

    A section has the keys with the same highest bits. Finding them takes a pass over all keys, so
    this is for slow samples, whose epoch then begins sooner and holds far less memory.
    """

    def __init__(self, order: Order, size: int, *key: int) -> None:
        self._entropy, self._size = order.entropy(*key), size
        # The section in hand, its first position, and its indices.
        self._held: tuple[int, int, Array] = -1, 0, np.empty(0, np.int64)

    def __getitem__(self, wanted: slice) -> Array:
        """The slice, which starts below `size`, as far as the section goes in which it starts."""
        section, first, indices = self._held
        if not first <= wanted.start <= first + len(indices):  # As on resuming.
            counts = [np.bincount(x, minlength=2**_SECTION_BITS) for _, _, x in self._blocks()]
            starts = offsets(np.sum(counts, 0))
            section = int(starts.searchsorted(wanted.start, "right")) - 1
            first, indices = int(starts[section]), self._sorted(section)
        while wanted.start == first + len(indices):
            section, first, indices = section + 1, wanted.start, self._sorted(section + 1)
        self._held = section, first, indices
        return indices[wanted.start - first : wanted.stop - first]

    def _sorted(self, section: int) -> Array:
        keys, indices = [], []
        for start, block, sections in self._blocks():
            found = np.flatnonzero(sections == section)
            keys.append(block[found])
            indices.append((found + start).astype(np.uint64))
        return _sorted_by(np.hstack(keys), np.hstack(indices), self._size)

    def _blocks(self) -> Iterator[tuple[int, Array, Array]]:
        """Each block's first index, its keys, and their sections."""
        bits = np.random.PCG64(self._entropy)
        for start in range(0, self._size, _KEYS_AT_ONCE):
            keys = bits.random_raw(min(_KEYS_AT_ONCE, self._size - start))
            yield start, keys, (keys >> np.uint64(64 - _SECTION_BITS)).view(np.int64)


def _sorted_by(keys: Array, indices: Array, size: int) -> Array:
    """The indices, which are below `size`, in the order of their keys. It overwrites `keys`."""
    index_bits = np.uint64((1 << size.bit_length()) - 1)
    keys &= ~index_bits
    keys |= indices
    keys.sort()
    keys &= index_bits
    return keys.view(np.int64)
