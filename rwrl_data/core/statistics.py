"""Figures that describe episodes."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rwrl_data.core import nests
from rwrl_data.core.arrays import TEXT, Array, ranges
from rwrl_data.core.layout import Leaf
from rwrl_data.core.nests import Nest

if TYPE_CHECKING:
    from rwrl_data.core.episodes import Episodes

# Rows are widened to float64 this many values at a time, so that pixels fit in memory.
_CHUNK_VALUES = 2**18


class Moments(NamedTuple):
    """Float64 nests with the fields and the shapes of one step, less its text."""

    mean: Nest
    std: Nest


def statistics(values: Array) -> dict[str, float]:
    """Min, median, mean and max; nothing for no values."""
    if not len(values):
        return {}
    with np.errstate(invalid="ignore"):
        found = values.min(), np.median(values), values.mean(), values.max()
    return {k: v.item() for k, v in zip(("min", "median", "mean", "max"), found, strict=True)}


def of_complete(episodes: "Episodes", gamma: float) -> dict[str, Any]:
    """See `Episodes.statistics`."""
    complete = episodes.complete
    return {
        "count": int(complete.sum()),
        "returns": statistics(episodes.returns(gamma=gamma)[complete]),
        "lengths": statistics(episodes.lengths[complete]),
    }


def moments(episodes: "Episodes") -> Moments:
    """See `Episodes.moments`."""
    found = {x.path: leaf_moments(episodes, x) for x in episodes.layout.leaves if x.dtype != TEXT}
    return Moments(*(nests.unflatten((p, pair[i]) for p, pair in found.items()) for i in (0, 1)))


def leaf_moments(episodes: "Episodes", leaf: Leaf) -> tuple[Array, Array]:
    """One leaf's mean and standard deviation (over N, not N − 1), of the rows that hold data."""
    if not len(episodes):
        raise ValueError("There are no episodes to take a mean of.")
    catalog, stored = episodes.catalog, episodes.layout.view(episodes.blocks, leaf)
    counts = catalog.lengths + (catalog.has_final_observation & leaf.per_observation)
    rows = ranges(catalog.row_offsets[:-1], counts)
    size = max(1, _CHUNK_VALUES // max(1, leaf.width))

    def deviations(centre: Array) -> Iterator[Array]:
        for start in range(0, len(rows), size):
            yield np.subtract(stored[rows[start : start + size]], centre, dtype=np.float64)

    # Measured from the first row, a constant column has exactly its value and no spread.
    origin = np.nan_to_num(stored[0, ...].astype(np.float64), posinf=0, neginf=0)
    with np.errstate(invalid="ignore", over="ignore"):
        mean = origin + sum(x.sum(axis=0) for x in deviations(origin)) / len(rows)
        variance = sum(np.square(x).sum(axis=0) for x in deviations(mean)) / len(rows)
    return np.asarray(mean), np.asarray(np.sqrt(variance))
