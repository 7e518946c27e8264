"""Where the bins of each column begin and end."""

import numpy as np

from rwrl_data.support.arrays import Array

# NumPy is slow along short rows, so this many are handled as one.
_ROWS_AT_ONCE = 256


def uniform_edges(data: Array, num_bins: int) -> Array:
    """[columns, num_bins + 1], evenly spaced from each column's least value to its greatest."""
    whole, width = len(data) - len(data) % _ROWS_AT_ONCE, data.shape[1]
    wide, parts = data[:whole].reshape(-1, _ROWS_AT_ONCE * width), [data[whole:]]
    if whole:
        parts += [wide.min(axis=0).reshape(-1, width), wide.max(axis=0).reshape(-1, width)]
    extremes = np.concatenate(parts, dtype=np.float64)
    _check_finite(extremes, data)
    spans = zip(extremes.min(axis=0), extremes.max(axis=0), strict=True)
    return np.array([np.linspace(low, high, num_bins + 1) for low, high in spans])


def quantile_edges(data: Array, num_bins: int) -> Array:
    """[columns, num_bins + 1]: each column's `np.quantile`s, unless ties would waste bins."""
    columns = np.empty(data.shape[::-1], data.dtype)
    for start in range(0, len(data), 8 * _ROWS_AT_ONCE):  # In pieces that fit the cache.
        rows = slice(start, start + 8 * _ROWS_AT_ONCE)
        columns[:, rows] = data[rows].T
    columns.sort(axis=1)
    _check_finite(columns[:, [0, -1]], data)
    # Whole numbers, so that an edge that falls on a value is exactly that value.
    ranks, remainders = np.divmod(np.arange(num_bins + 1) * (len(data) - 1), num_bins)
    below, above = (columns[:, at].astype(np.float64) for at in (ranks, ranks + (remainders > 0)))
    edges: Array = below + (above - below) * (remainders / num_bins)
    for column, own in zip(columns, edges, strict=True):
        limits = thresholds(own[None], column.dtype)[0]
        used = np.count_nonzero(np.diff(column.searchsorted(limits), prepend=0, append=len(column)))
        if used < num_bins:
            ends = np.append(np.flatnonzero(column[1:] != column[:-1]) + 1, len(column))
            if used < len(ends):
                own[:] = _edges_around_ties(column[ends - 1].astype(np.float64), ends, num_bins)
    return edges


def _edges_around_ties(values: Array, ends: Array, num_bins: int) -> Array:
    """Bin edges for a column with many ties, where quantiles would leave bins empty.

    `values` are its distinct values, and `ends` the number of its rows up to each.
    """
    if 2 * len(values) - 1 <= num_bins:  # A bin of no width for each, which decodes exactly.
        edges = np.stack([values, np.nextafter(values, np.inf)], axis=1).ravel()[:-1]
    else:
        cuts, bins = [0], min(num_bins, len(values))
        for left in range(bins, 1, -1):  # Each bin takes its share of the rows that are left.
            before = ends[cuts[-1] - 1] if cuts[-1] else 0
            fitting = ends.searchsorted(before + (ends[-1] - before) / left, side="right")
            cuts.append(min(max(int(fitting), cuts[-1] + 1), len(values) - left + 1))
        above = np.array(cuts[1:], np.int64)
        middles = np.maximum(
            values[above - 1] / 2 + values[above] / 2, np.nextafter(values[above - 1], np.inf)
        )
        edges = np.concatenate([values[:1], middles])
    return np.pad(edges, (0, num_bins + 1 - len(edges)), constant_values=values[-1])


STRATEGIES = {"uniform": uniform_edges, "quantile": quantile_edges}


def thresholds(edges: Array, dtype: type[np.floating] | np.dtype[np.floating]) -> Array:
    """The inner edges, rounded up to `dtype`: comparing in it then gives what float64 would."""
    inner = edges[:, 1:-1]
    with np.errstate(over="ignore"):
        rounded = inner.astype(dtype)
        above = np.nextafter(rounded, np.full_like(rounded, np.inf))
    return np.ascontiguousarray(np.where(rounded < inner, above, rounded))


def _check_finite(extremes: Array, data: Array) -> None:
    if not np.isfinite(extremes).all():
        row, column = np.argwhere(~np.isfinite(data))[0]
        found = "NaN" if np.isnan(data[row, column]) else "infinite"
        raise ValueError(f"Row {row:,}, column {column} is {found}. Bins need finite data.")
