"""Figures that describe episodes."""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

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
        seed: of the sample, or the generator to draw it from.
        has_moments: False leaves `mean` and `std` at 0, which saves a pass over each piece.

    Attributes:
        std: over N, not N − 1.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        sampled_rows: int = 0,
        share: float = 1.0,
        seed: int | np.random.Generator = 0,
        has_moments: bool = True,
    ) -> None:
        self.count, self.low, self.high = 0, np.full(shape, np.inf), np.full(shape, -np.inf)
        self.mean, self.std = np.zeros(shape), np.zeros(shape)
        self._most_kept, self._kept, self._num_kept = sampled_rows, list[Array](), 0
        self._share, self._rng, self._has_moments = share, np.random.default_rng(seed), has_moments

    def add(self, rows: Array) -> None:
        self.add_piece(lambda: [rows])

    def add_piece(self, chunks: Callable[[], Iterable[Array]]) -> None:
        """`chunks` gives the piece's rows, a few at a time. For the moments it is called twice."""
        count, origin, total = 0, None, np.zeros(self.low.shape)
        with np.errstate(invalid="ignore", over="ignore"):
            for rows in filter(len, chunks()):
                count += len(rows)
                self._bound(rows.min(axis=0), rows.max(axis=0))
                if self._most_kept:
                    self._keep(rows[self._rng.random(len(rows)) < self._share])
                if not self._has_moments:
                    continue
                if origin is None:  # Measured from the first row, a constant has exactly no spread.
                    origin = np.nan_to_num(rows[0, ...].astype(np.float64), posinf=0, neginf=0)
                total += np.subtract(rows, origin, dtype=np.float64).sum(axis=0)
            if origin is None:
                self.count += count
                return
            mean = origin + total / count
            deviations = (np.subtract(rows, mean, dtype=np.float64) for rows in chunks())
            self._merge(
                count, mean, np.sqrt(sum(np.square(x).sum(axis=0) for x in deviations) / count)
            )

    def include(self, other: "RunningStatistics") -> None:
        """Adds the rows that `other` has seen. If they were one piece, it equals `add_piece`."""
        if not other.count:
            return
        with np.errstate(invalid="ignore", over="ignore"):
            self._bound(other.low, other.high)
            self._merge(other.count, other.mean, other.std)
        if other._kept:
            self.thin_to(other._share)
            self._keep(self._thinned(other.sample, self._share / other._share))

    def thin_to(self, share: float) -> None:
        """Makes the sample one of at most this share of the rows."""
        if share < self._share:
            self._thin(share / self._share)
            self._share = share

    def continued_after(self, rows: int) -> Callable[[], "RunningStatistics"]:
        """Makes empty statistics that sample as these would, once given so many more rows.

        They draw from one generator in turn. It holds if `has_room_for` all rows that they get.
        """
        rng = copy.deepcopy(self._rng)
        _advance(rng, rows)
        settings = self.low.shape, self._most_kept, self._share, rng, self._has_moments
        return functools.partial(RunningStatistics, *settings)

    def has_room_for(self, rows: int) -> bool:
        """Whether the sample takes so many more rows unthinned, by ten standard deviations."""
        kept = rows * self._share + 10 * (rows * self._share * (1 - self._share)) ** 0.5
        return not self._most_kept or self._num_kept + kept <= self._most_kept

    def skip_draws(self, rows: int) -> None:
        """After including so many rows that were sampled by `continued_after`."""
        _advance(self._rng, rows)

    def state(self) -> dict[str, Any]:
        """As arrays and numbers, for `restore`. There must be a sample."""
        figures = {name: getattr(self, name) for name in ("count", "low", "high", "mean", "std")}
        return {**figures, "share": self._share, "sample": self.sample}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.low, self.high, self.mean, self.std = (
            state[name] for name in ("low", "high", "mean", "std")
        )
        self.count, self._share = int(state["count"]), float(state["share"])
        self._kept = [state["sample"]]
        self._num_kept = len(self._kept[0])

    def _bound(self, low: Array, high: Array) -> None:
        self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)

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
        at_once = CHUNK_VALUES // max(len(sample), 1) + 1
        found = np.empty((len(levels), len(columns)))
        with np.errstate(invalid="ignore", over="ignore"):
            for start in range(0, len(columns), at_once):
                some = columns[start : start + at_once].astype(np.float64, order="C")
                found[:, start : start + at_once] = np.quantile(some, levels, axis=1)
        return found.reshape(len(levels), *self.low.shape)

    def _keep(self, rows: Array) -> None:
        self._kept.append(rows)
        self._num_kept += len(rows)
        while self._num_kept > self._most_kept:
            self._share *= _THINNING
            self._thin(_THINNING)

    def _thin(self, factor: float) -> None:
        self._kept = [self._thinned(rows, factor) for rows in self._kept]
        self._num_kept = sum(map(len, self._kept))

    def _thinned(self, rows: Array, factor: float) -> Array:
        return rows if factor == 1 else rows[self._rng.random(len(rows)) < factor]


def _advance(rng: np.random.Generator, draws: int) -> None:
    assert isinstance(rng.bit_generator, np.random.PCG64)  # Each float takes one of its steps.
    rng.bit_generator.advance(draws)
