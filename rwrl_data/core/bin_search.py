"""Finding each value's bin: the number of its column's thresholds that it reaches."""

import numpy as np

from rwrl_data.core.arrays import Array

_CHUNK_VALUES = 48_000
_MOST_CELLS_A_COLUMN = 2**14
_MOST_CELLS = 2**22  # Float32 counts this far exactly.


def thresholds(edges: Array, dtype: type[np.floating] | np.dtype[np.floating]) -> Array:
    """The inner edges, rounded up to `dtype`: comparing in it then gives what float64 would."""
    inner = edges[:, 1:-1]
    with np.errstate(over="ignore"):
        rounded = inner.astype(dtype)
        above = np.nextafter(rounded, np.full_like(rounded, np.inf))
    return np.ascontiguousarray(np.where(rounded < inner, above, rounded))


def bisect(limits: Array, values: Array, columns: Array) -> Array:
    """The bins of values of these columns, by one binary search for all of them."""
    depth = limits.shape[1].bit_length()
    padded = np.full((len(limits), 2**depth), np.nan, limits.dtype)  # Nothing reaches NaN.
    padded[:, 1 : limits.shape[1] + 1] = limits
    firsts = columns.astype(np.int64) << depth
    places = np.broadcast_to(firsts, values.shape).copy()
    for level in reversed(range(depth)):
        places += (values >= padded.take(places + 2**level)) * 2**level
    places -= firsts
    return places


class Grid:
    """Finds the bins of many rows, most of them by a look-up in a fine, even grid.

    Values and thresholds get their cells from one function that never decreases, rounding and all.
    So the values of a cell without a threshold share a bin, and only the others need a search.
    """

    def __init__(self, edges: Array, dtype: np.dtype[np.floating]) -> None:
        self._limits = limits = thresholds(edges, dtype)
        width, num_bins = len(edges), edges.shape[1] - 1
        self.dtype = np.min_scalar_type(num_bins - 1)
        self._unsure = np.iinfo(self.dtype).max  # If it is a bin too, the search finds it again.
        cells = max(1, min(_MOST_CELLS_A_COLUMN, _MOST_CELLS // width))
        if width > _MOST_CELLS:
            raise ValueError(f"At most {_MOST_CELLS:,} columns can be encoded, not {width:,}.")
        # The end bins are left out, since outliers stretch them.
        low, high = edges[:, min(1, num_bins - 1)], edges[:, -2]
        first = np.arange(width) * cells
        with np.errstate(all="ignore"):
            scale = np.clip(np.where(high > low, (cells - 4) / (high - low), 1), 1e-30, 1e30)
            shift = np.clip(first + 2 - low * scale, -1e30, 1e30)
        terms = np.array([scale, shift, first, first + cells - 1], dtype)
        # Repeated, since broadcasting over short rows is slow.
        self._terms = np.tile(terms, max(1, _CHUNK_VALUES // width))
        marked = _cells(limits, terms[:, :, None])
        counts = np.diff(marked, prepend=first[:, None], append=first[:, None] + cells)
        self._table = np.tile(np.arange(num_bins, dtype=self.dtype), width).repeat(counts.ravel())
        self._table[marked] = self._unsure

    def find(self, rows: Array, out: Array) -> None:
        """Writes the bins of a matrix without NaN to `out`, which is contiguous and of `dtype`."""
        values, bins, size = rows.reshape(-1), out.reshape(-1), self._terms.shape[1]
        for start in range(0, len(values), size):
            chunk = values[start : start + size]
            cells = _cells(chunk, self._terms[:, : len(chunk)])
            self._table.take(cells, out=bins[start : start + size], mode="wrap")
        for start in range(0, len(values), 32 * size):
            unsure = start + np.flatnonzero(bins[start : start + 32 * size] == self._unsure)
            bins[unsure] = bisect(self._limits, values[unsure], unsure % rows.shape[1])


def _cells(values: Array, terms: Array) -> Array:
    scale, shift, first, last = terms
    with np.errstate(over="ignore", under="ignore"):
        places: Array = values * scale
        places += shift
    np.maximum(places, first, out=places)
    np.minimum(places, last, out=places)
    return places.astype(np.int32)
