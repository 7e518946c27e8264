"""Histograms and counts of more values than fit in memory."""

import collections
from collections.abc import Iterable, Mapping

import numpy as np

from rwrl_data.support.arrays import Array

BINS = 40
MOST_TEXTS = 1000
_TEXT_LENGTH = 200


class Histograms:
    """One histogram a column. Give all rows to `bound`, and then all again to `count`.

    NaN and infinity are counted apart, and enter no other figure.
    """

    def __init__(self, columns: int, *, whole: bool) -> None:
        self.whole = whole
        self.low, self.high = np.full(columns, np.inf), np.full(columns, -np.inf)
        self.nans, self.infinities = np.zeros((2, columns), np.int64)
        self._counts = np.zeros((columns, BINS), np.int64)
        self._sums, self._squares = np.zeros((2, columns))

    @classmethod
    def of(cls, values: Array, among: Array | None = None) -> "Histograms":
        """The one histogram of a vector, over its own range or that of `among`."""
        histograms = cls(1, whole=values.dtype.kind != "f")
        histograms.bound((values if among is None else among)[:, None])
        histograms.count(values[:, None])
        return histograms

    def bound(self, rows: Array) -> None:
        values = rows.astype(np.float64)
        finite = np.isfinite(values)
        self.low = np.minimum(self.low, values.min(axis=0, where=finite, initial=np.inf))
        self.high = np.maximum(self.high, values.max(axis=0, where=finite, initial=-np.inf))
        if not finite.all():
            self.nans += np.isnan(values).sum(axis=0)
            self.infinities += np.isinf(values).sum(axis=0)

    def count(self, rows: Array) -> None:
        low, half_span = self._frame()
        finite = np.isfinite(rows)
        half_offsets = np.where(finite, rows.astype(np.float64), low) / 2 - low / 2
        # Sums of values scaled to [0, 1] neither overflow nor cancel.
        scaled = half_offsets / np.where(half_span > 0, half_span, 1)
        self._sums += scaled.sum(axis=0)
        self._squares += np.square(scaled).sum(axis=0)
        bins = 2 * half_offsets / self._values_a_bin() if self.whole else scaled * BINS
        cells = bins.astype(np.int64).clip(0, BINS - 1) + BINS * np.arange(len(low))
        found = np.bincount(cells[finite], minlength=self._counts.size)
        self._counts += found.reshape(self._counts.shape)

    @classmethod
    def within(cls, low: Array, high: Array, *, whole: bool) -> "Histograms":
        """Empty ones, to `count` a part of the rows that had these bounds."""
        histograms = cls(len(low), whole=whole)
        histograms.low, histograms.high = low, high
        return histograms

    def include(self, other: "Histograms") -> None:
        """Takes in the bounds of other rows; or their counts, made `within` the same bounds."""
        self.low, self.high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        self.nans += other.nans
        self.infinities += other.infinities
        self._counts += other._counts
        self._sums += other._sums
        self._squares += other._squares

    def counts(self, column: int) -> Array:
        """The counts of equal bins from `low` to `high`."""
        used = BINS
        if self.whole:
            used = int(2 * self._frame()[1][column] / self._values_a_bin()[column]) + 1
        return self._counts[column, :used]

    def mean_and_deviation(self, column: int) -> tuple[float, float]:
        """A column's mean and standard deviation. It must have a finite value."""
        total, half_span = self._counts[column].sum(), self._frame()[1][column]
        mean = self._sums[column] / total
        deviation = max(self._squares[column] / total - mean**2, 0) ** 0.5
        return 2 * (self.low[column] / 2 + mean * half_span), 2 * deviation * half_span

    def _frame(self) -> tuple[Array, Array]:
        """The lowest value and half the range, since the whole range may overflow."""
        low, high = (np.where(np.isfinite(x), x, 0) for x in (self.low, self.high))
        return low, high / 2 - low / 2

    def _values_a_bin(self) -> Array:
        """Bins of integers hold equally many each, or the histogram would look like a comb."""
        return np.ceil((2 * self._frame()[1] + 1) / BINS)


class TextCounts:
    """How often each of the first `MOST_TEXTS` distinct texts occurs, and how many others do."""

    def __init__(self, known: Iterable[str] = ()) -> None:
        """The texts that are `known` count as the first."""
        self.counts = collections.Counter(dict.fromkeys(known, 0))
        self.others = 0

    def count(self, texts: Iterable[str]) -> None:
        self.include(collections.Counter(texts))

    def include(self, counts: Mapping[str, int], others: int = 0) -> None:
        self.others += others
        for text, count in counts.items():
            key = text[: _TEXT_LENGTH + 1]
            if key in self.counts or len(self.counts) < MOST_TEXTS:
                self.counts[key] += count
            else:
                self.others += count
