"""The figures that a normalizer is fitted by, from data that may be larger than memory."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from rwrl_data.core.statistics import leaf_moments
from rwrl_data.store.fixed import EpisodeStore
from rwrl_data.store.layout import Leaf
from rwrl_data.support.arrays import Array

Pieces = Callable[[], Iterable[EpisodeStore]]  # Each call is a pass over the data.
Figures = dict[Leaf, tuple[Array, Array]]  # For each leaf, what maps to 0, and the distance to 1.

_QUANTILES = (0.01, 0.99)
_MOST_SAMPLED_VALUES = 2**25
_CHUNK_VALUES = 2**18


def mean_and_deviation(pieces: Pieces, leaves: Sequence[Leaf]) -> Figures:
    found: dict[Leaf, tuple[int, Array, Array]] = {}
    for store in pieces():
        for leaf in leaves:
            count, (mean, std) = _count(store, leaf), leaf_moments(store, leaf)
            if leaf in found:  # Chan's formula for the union of two samples.
                before, old_mean, old_std = found[leaf]
                share, distance = count / (before + count), mean - old_mean
                within = (1 - share) * old_std**2 + share * std**2
                std = np.sqrt(within + share * (1 - share) * distance**2)
                count, mean = before + count, old_mean + share * distance
            found[leaf] = count, mean, std
    return {leaf: (mean, std) for leaf, (_, mean, std) in found.items()}


def extremes(pieces: Pieces, leaves: Sequence[Leaf]) -> Figures:
    low = {leaf: np.full(leaf.shape, np.inf) for leaf in leaves}
    high = {leaf: np.full(leaf.shape, -np.inf) for leaf in leaves}
    for store in pieces():
        for leaf in leaves:
            for values in store.values_of(leaf, _CHUNK_VALUES):
                low[leaf] = np.minimum(low[leaf], values.min(axis=0))
                high[leaf] = np.maximum(high[leaf], values.max(axis=0))
    return {leaf: _centre_and_half(low[leaf], high[leaf]) for leaf in leaves}


def quantiles(pieces: Pieces, leaves: Sequence[Leaf]) -> Figures:
    """Exact, unless there are too many values to hold: then those of a seeded sample of rows."""
    counts = dict.fromkeys(leaves, 0)
    for store in pieces():
        for leaf in leaves:
            counts[leaf] += _count(store, leaf)
    share = _MOST_SAMPLED_VALUES / max(sum(n * leaf.width for leaf, n in counts.items()), 1)
    kept: dict[Leaf, list[Array]] = {leaf: [] for leaf in leaves}
    draws = {leaf: np.random.default_rng(0) for leaf in leaves}
    for store in pieces():
        for leaf in leaves:
            for values in store.values_of(leaf, _CHUNK_VALUES):
                # A row that isn't finite is always kept, so that it is noticed.
                is_odd = ~np.isfinite(values).reshape(len(values), leaf.width).all(axis=1)
                is_odd &= is_odd.cumsum() == 1
                kept[leaf].append(values[(draws[leaf].random(len(values)) < share) | is_odd])
    found = {}
    for leaf in leaves:
        sample = np.concatenate(kept.pop(leaf))
        columns = sample.reshape(len(sample), leaf.width).T
        ends = [
            np.quantile(x.astype(np.float64), _QUANTILES) + 0 * x.sum(dtype=float) for x in columns
        ]
        low, high = np.reshape(ends, (leaf.width, 2)).T
        found[leaf] = _centre_and_half(low.reshape(leaf.shape), high.reshape(leaf.shape))
    return found


METHODS = {"standard": mean_and_deviation, "minmax": extremes, "quantile": quantiles}


def _centre_and_half(low: Array, high: Array) -> tuple[Array, Array]:
    return low / 2 + high / 2, high / 2 - low / 2


def _count(store: EpisodeStore, leaf: Leaf) -> int:
    return int(store.catalog.row_counts(leaf.per_observation).sum())
