"""Figures that describe episodes."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from rwrl_data.store.fixed import EpisodeStore
from rwrl_data.store.layout import Names, select
from rwrl_data.support import nests
from rwrl_data.support.arrays import TEXT, Array
from rwrl_data.support.nests import Nest

# Rows are widened to float64 this many values at a time, so that pixels fit in memory.
CHUNK_VALUES = 2**18
_THINNING = 0.75


class Moments(NamedTuple):
    """What `Episodes.moments` gives.

    Attributes:
        mean, std: float64 dicts with the fields and the shapes of one step, less its text.

    Example:
        >>> episode = rd.Episode([0.0, 1.0, 2.0], [0, 0], [2, 4], [1, 1])
        >>> float(rd.Episodes.from_episodes([episode]).moments().mean["reward"])
        3.0
    """

    mean: Nest
    std: Nest


def statistics(values: Array) -> dict[str, float]:
    """The min, median, mean and max. An empty dict if there are no values."""
    if not len(values):
        return {}
    with np.errstate(invalid="ignore"):
        found = values.min(), np.median(values), values.mean(), values.max()
    return {k: v.item() for k, v in zip(("min", "median", "mean", "max"), found, strict=True)}


def moments(store: EpisodeStore, keys: Names | None) -> Moments:
    """See `Episodes.moments`."""
    observed = select(store.layout.under("observation"), keys, flat=False)
    leaves = [x for x in store.layout.leaves if x.path[0] != "observation" or x in observed]
    if not len(store.catalog):
        raise ValueError("There are no episodes to take a mean of.")
    found = {leaf: RunningStatistics(leaf.shape) for leaf in leaves if leaf.dtype != TEXT}
    for leaf, running in found.items():
        running.add_piece(functools.partial(store.values_of, leaf, CHUNK_VALUES))
    return Moments(
        nests.unflatten((leaf.path, x.mean) for leaf, x in found.items()),
        nests.unflatten((leaf.path, x.std) for leaf, x in found.items()),
    )


class RunningStatistics:
    """Figures of each dimension, for rows that come piece by piece.

    A loader's state has a digest of a normalizer's figures, so their last bits must not change.

    Args:
        sampled_rows: the most rows to keep for `quantiles`. With more, a seeded sample is kept.
        share: of the rows, for that sample to begin with.

    Attributes:
        std: over N, not N − 1.
    """

    def __init__(self, shape: tuple[int, ...], sampled_rows: int = 0, share: float = 1.0) -> None:
        self.count, self.low, self.high = 0, np.full(shape, np.inf), np.full(shape, -np.inf)
        self.mean, self.std = np.zeros(shape), np.zeros(shape)
        self._most_kept, self._kept, self._num_kept = sampled_rows, list[Array](), 0
        self._share, self._rng = share, np.random.default_rng(0)

    def add(self, rows: Array) -> None:
        self.add_piece(lambda: [rows])

    def add_piece(self, chunks: Callable[[], Iterable[Array]]) -> None:
        """`chunks` gives the piece's rows, a few at a time. It is called twice."""
        count, origin, total = 0, None, np.zeros(self.low.shape)
        with np.errstate(invalid="ignore", over="ignore"):
            for rows in filter(len, chunks()):
                if origin is None:  # Measured from the first row, a constant has exactly no spread.
                    origin = np.nan_to_num(rows[0, ...].astype(np.float64), posinf=0, neginf=0)
                count += len(rows)
                total += np.subtract(rows, origin, dtype=np.float64).sum(axis=0)
                self.low = np.minimum(self.low, rows.min(axis=0))
                self.high = np.maximum(self.high, rows.max(axis=0))
                self._keep(rows)
            if origin is not None:
                mean = origin + total / count
                deviations = (np.subtract(rows, mean, dtype=np.float64) for rows in chunks())
                self._merge(
                    count, mean, np.sqrt(sum(np.square(x).sum(axis=0) for x in deviations) / count)
                )

    def _merge(self, count: int, mean: Array, std: Array) -> None:
        if self.count:  # Chan's formula for the union of two samples.
            share, distance = count / (self.count + count), mean - self.mean
            within = (1 - share) * self.std**2 + share * std**2
            std = np.sqrt(within + share * (1 - share) * distance**2)
            mean = self.mean + share * distance
        self.count, self.mean, self.std = self.count + count, np.asarray(mean), np.asarray(std)

    @property
    def sample(self) -> Array:
        return np.concatenate(self._kept)

    def quantiles(self, levels: Sequence[float]) -> Array:
        """With a first axis of `levels`."""
        sample = self.sample
        columns = sample.reshape(len(sample), self.low.size).T
        with np.errstate(invalid="ignore", over="ignore"):
            found = [np.quantile(column.astype(np.float64), levels) for column in columns]
        return np.reshape(np.transpose(found), (len(levels), *self.low.shape))

    def _keep(self, rows: Array) -> None:
        if not self._most_kept:
            return
        self._kept.append(rows[self._rng.random(len(rows)) < self._share])
        self._num_kept += len(self._kept[-1])
        while self._num_kept > self._most_kept:
            self._share *= _THINNING
            self._kept = [x[self._rng.random(len(x)) < _THINNING] for x in self._kept if len(x)]
            self._num_kept = sum(map(len, self._kept))
