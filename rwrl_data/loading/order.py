"""Which indices come next."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from rwrl_data.core.arguments import reader_share, seed_or_drawn, whole_number
from rwrl_data.core.arrays import Array

# Change this whenever a seed would give another order, so that older states are refused.
ALGORITHM = "pcg64-sort-1"


@dataclasses.dataclass(frozen=True)
class Order:
    """The options that decide the order, the same on every path."""

    batch_size: int
    seed: int
    shuffle: bool
    epochs: int | None
    shard: tuple[int, int]
    drop_remainder: bool

    @classmethod
    def checked(
        cls,
        batch_size: int,
        seed: int | None,
        shuffle: bool,
        epochs: int | None,
        shard: tuple[int, int],
        drop_remainder: bool,
    ) -> "Order":
        return cls(
            whole_number("batch_size", batch_size),
            seed_or_drawn(seed),
            bool(shuffle),
            None if epochs is None else whole_number("epochs", epochs, minimum=0),
            reader_share(shard),
            bool(drop_remainder),
        )

    def identity(self) -> dict[str, Any]:
        """What a saved state must agree with."""
        return {
            "algorithm": ALGORITHM,
            "batch_size": self.batch_size,
            "seed": self.seed,
            "shuffle": self.shuffle,
            "epochs": self.epochs,
            "shard": list(self.shard),
            "drop_remainder": self.drop_remainder,
        }

    def resuming(self, state: object) -> "Order":
        """With the seed of a saved state, for an iterator that drew its own."""
        seed = state.get("seed") if isinstance(state, Mapping) else None
        return dataclasses.replace(self, seed=seed) if type(seed) is int and seed >= 0 else self

    def entropy(self, *key: int) -> np.random.SeedSequence:
        return np.random.SeedSequence(self.seed, spawn_key=(self.shard[0], *key))

    def permutation(self, size: int, *key: int) -> Array:
        """An order of range(size) for this reader, keyed by the seed and `key`."""
        if not self.shuffle:
            return np.arange(size)
        # Sorting random keys beats a shuffle's scattered swaps, and rests only on PCG64's raw
        # stream, which NumPy keeps stable. The low bits carry the index, so no two keys tie.
        index_bits = np.uint64((1 << size.bit_length()) - 1)
        keys: Array = np.random.PCG64(self.entropy(*key)).random_raw(size)
        keys &= ~index_bits
        keys |= np.arange(size, dtype=np.min_scalar_type(size))
        keys.sort()
        keys &= index_bits
        return keys.view(np.int64)

    def refuse_empty_share(self, size: int, noun: str) -> None:
        """An endless run needs something to repeat."""
        if size == 0 and self.epochs is None:
            reader, readers = self.shard
            who = f"Reader {reader} of {readers} has" if readers > 1 else "There are"
            raise ValueError(f"{who} no {noun}, so an endless run can't give a batch.")
