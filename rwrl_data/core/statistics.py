"""Figures that describe episodes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rwrl_data.store.fixed import EpisodeStore
from rwrl_data.store.layout import Leaf, Names, select
from rwrl_data.support import nests
from rwrl_data.support.arrays import TEXT, Array
from rwrl_data.support.nests import Nest

# Rows are widened to float64 this many values at a time, so that pixels fit in memory.
_CHUNK_VALUES = 2**18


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
    found = {x.path: leaf_moments(store, x) for x in leaves if x.dtype != TEXT}
    return Moments(*(nests.unflatten((p, pair[i]) for p, pair in found.items()) for i in (0, 1)))


def leaf_moments(store: EpisodeStore, leaf: Leaf) -> tuple[Array, Array]:
    """One leaf's mean and standard deviation (over N, not N − 1), of the rows that hold data."""
    if not len(store.catalog):
        raise ValueError("There are no episodes to take a mean of.")
    rows = store.rows_with(leaf)

    def deviations(centre: Array) -> Iterator[Array]:
        for values in store.values_of(leaf, _CHUNK_VALUES):
            yield np.subtract(values, centre, dtype=np.float64)

    # Measured from the first row, a constant column has exactly its value and no spread.
    first = store.values_at(leaf, rows[:1])[0, ...]
    origin = np.nan_to_num(first.astype(np.float64), posinf=0, neginf=0)
    with np.errstate(invalid="ignore", over="ignore"):
        mean = origin + sum(x.sum(axis=0) for x in deviations(origin)) / len(rows)
        variance = sum(np.square(x).sum(axis=0) for x in deviations(mean)) / len(rows)
    return np.asarray(mean), np.asarray(np.sqrt(variance))
