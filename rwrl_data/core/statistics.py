"""Figures that describe episodes."""

from collections.abc import Sequence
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
        for values in store.values_of(leaf, CHUNK_VALUES):
            running.add(values)
    return Moments(
        nests.unflatten((leaf.path, x.mean) for leaf, x in found.items()),
        nests.unflatten((leaf.path, x.std) for leaf, x in found.items()),
    )


class RunningStatistics:
    """Figures of each dimension, for rows that come a few at a time.

    Args:
        sampled_rows: how many rows may be kept for `quantiles`. With more, a seeded sample is.
    """

    def __init__(self, shape: tuple[int, ...], sampled_rows: int = 0) -> None:
        self.count, self.low, self.high = 0, np.full(shape, np.inf), np.full(shape, -np.inf)
        self._origin, self._sum, self._squares = (np.zeros(shape) for _ in range(3))
        self._most_kept, self._kept, self._num_kept = sampled_rows, list[Array](), 0
        self._share, self._rng = 1.0, np.random.default_rng(0)

    @np.errstate(invalid="ignore", over="ignore")
    def add(self, rows: Array) -> None:
        if not len(rows):
            return
        if not self.count:  # Measured from the first row, a constant has exactly no spread.
            self._origin = np.nan_to_num(rows[0, ...].astype(np.float64), posinf=0, neginf=0)
        self.low = np.minimum(self.low, rows.min(axis=0))
        self.high = np.maximum(self.high, rows.max(axis=0))
        offsets = np.subtract(rows, self._origin, dtype=np.float64)
        total, count = offsets.sum(axis=0), self.count + len(rows)
        offsets -= total / len(rows)
        # Chan's formula for the union of two samples.
        distance = total / len(rows) - self._sum / max(self.count, 1)
        self._squares += np.square(offsets, out=offsets).sum(axis=0)
        self._squares += distance**2 * (self.count * len(rows) / count) if self.count else 0
        self._sum, self.count = self._sum + total, count
        if self._most_kept:
            self._keep(rows)

    @property
    def mean(self) -> Array:
        return np.asarray(self._origin + self._sum / self.count)

    @property
    def std(self) -> Array:
        """Over N, not N − 1."""
        return np.asarray(np.sqrt(self._squares / self.count))

    @property
    def sample(self) -> Array:
        return np.concatenate(self._kept)

    @np.errstate(invalid="ignore", over="ignore")
    def quantiles(self, levels: Sequence[float]) -> Array:
        """With a first axis of `levels`."""
        sample = self.sample
        columns = sample.reshape(len(sample), self.low.size).T
        found = [np.quantile(column.astype(np.float64), levels) for column in columns]
        return np.reshape(np.transpose(found), (len(levels), *self.low.shape))

    def _keep(self, rows: Array) -> None:
        self._kept.append(rows[self._rng.random(len(rows)) < self._share])
        self._num_kept += len(self._kept[-1])
        while self._num_kept > self._most_kept:
            self._share *= _THINNING
            self._kept = [x[self._rng.random(len(x)) < _THINNING] for x in self._kept if len(x)]
            self._num_kept = sum(map(len, self._kept))
