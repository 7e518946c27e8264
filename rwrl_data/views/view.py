"""What every view can do."""

import abc
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar, cast

import numpy as np

from rwrl_data.core import nests
from rwrl_data.core.arguments import whole_number
from rwrl_data.core.arrays import Array, checked_indices
from rwrl_data.core.fetched import Fetched

Sample = TypeVar("Sample")
Rng = np.random.Generator | int | None


class View(abc.ABC, Generic[Sample]):
    """A function from an index to a sample. Indices run in time order."""

    # False if the samples may change between two reads, as they do over a store that grows.
    is_fixed = True

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read(self, indices: Array) -> Sample:
        """The samples at a vector of valid indices, in new C-contiguous arrays."""

    @abc.abstractmethod
    def identity(self) -> dict[str, Any]:
        """The options and a digest of the data: all that decides the samples. JSON-safe."""

    def draw(self, indices: Array, rng: Rng | np.random.SeedSequence) -> Sample:
        """`read`, with the randomness of a view that has any taken from `rng`."""
        return self.read(indices)

    @property
    def version(self) -> int:
        """It differs whenever the samples do."""
        return len(self)

    def __getitem__(self, key: Any) -> Sample:
        """One sample for an integer; a batch for integers, a slice or a mask."""
        indices = checked_indices(key, len(self), "samples")
        batch = self.read(indices.reshape(-1))
        if indices.ndim == 1:
            return batch
        return cast(
            Sample, nests.map_leaves(lambda x: x.reshape(indices.shape + x.shape[1:])[()], batch)
        )

    def __getitems__(self, indices: Any) -> Sequence[Sample]:
        """The samples at `indices`, read as one batch. PyTorch's `DataLoader` calls this."""
        if isinstance(indices, range):  # NumPy would convert it item by item.
            indices = np.arange(indices.start, indices.stop, indices.step)
        checked = checked_indices(indices, len(self), "samples").reshape(-1)
        return Fetched(self.read(checked), len(checked))

    def __iter__(self) -> Iterator[Sample]:
        return (self[index] for index in range(len(self)))

    def sample(self, batch_size: int, *, rng: Rng = None) -> Sample:
        """A batch drawn uniformly with replacement. `rng` is a NumPy generator or a seed."""
        size = len(self)
        if size == 0:
            raise ValueError(f"There is nothing to draw from: {self!r} is empty.")
        count = whole_number("batch_size", batch_size)
        # For a small batch this takes a third of the time of `integers`; its bias is size / 2^53.
        return self.read((np.random.default_rng(rng).random(count) * size).astype(np.intp))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self):,} samples)"
