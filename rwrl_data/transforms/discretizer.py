"""Numbers to tokens and back, with bins for each column."""

import os
import sys
from typing import Any, TypeAlias

import numpy as np

from rwrl_data.files.documents import save_document, saved_document
from rwrl_data.store import kernel
from rwrl_data.support.arguments import whole_number
from rwrl_data.support.arrays import TEXT, Array, as_array, read_only
from rwrl_data.support.errors import counted, unknown_name
from rwrl_data.support.fingerprint import fingerprint
from rwrl_data.transforms.bins import STRATEGIES, thresholds

ColumnRange: TypeAlias = slice | range | tuple[int, int] | None

_FORMAT, _VERSION = "rwrl_data.discretizer", 1


class Discretizer:
    """Bins for each column of a matrix. `fit` and `load` make one.

    Bin k of column c holds edges[c, k] ≤ x < edges[c, k + 1]; the end bins also hold all beyond.
    The methods take arrays or PyTorch tensors with any leading axes, and return the same kind.

    Args:
        edges: [columns, num_bins + 1], ascending in each column.
        dtype: float32 or float64, which `decode` gives.

    Raises:
        ValueError: the edges are out of order or not finite.

    Example:
        >>> rd.Discretizer([[0, 1, 10]]).encode([[0.5], [3.0]]).tolist()
        [[0], [1]]
    """

    def __init__(self, edges: Any, *, dtype: Any = np.float64) -> None:
        self._edges = edges = np.array(edges, np.float64)
        self.dtype = np.dtype(dtype)
        if self.dtype not in (np.float32, np.float64):
            raise ValueError(f"dtype must be float32 or float64, not {self.dtype}.")
        if edges.ndim != 2 or edges.shape[0] < 1 or edges.shape[1] < 2:
            raise ValueError(f"Edges must be [columns, num_bins + 1], not {list(edges.shape)}.")
        with np.errstate(all="ignore"):
            widths = np.diff(edges)
        if not (np.isfinite(widths) & (widths >= 0)).all():
            raise ValueError("Each column's edges must be in order, and a finite distance apart.")
        self._centres = edges[:, :-1] + widths / 2

    @classmethod
    def fit(cls, array: Any, *, num_bins: int = 100, strategy: str = "uniform") -> "Discretizer":
        """Bins for each column of some data.

        Args:
            array: finite [rows, columns].
            num_bins: for each column.
            strategy: bins of equal width ("uniform"), or of equal count ("quantile").

        Returns:
            The discretizer.

        Raises:
            ValueError: a value is NaN or infinite.

        Example:
            >>> rd.Discretizer.fit([[0.0], [4.0]], num_bins=2).edges.tolist()
            [[0.0, 2.0, 4.0]]
        """
        num_bins = whole_number("num_bins", num_bins)
        if strategy not in STRATEGIES:
            raise unknown_name("strategy", strategy, STRATEGIES)
        data = _floats(array, "array")
        if data.ndim != 2 or not data.size:
            raise ValueError(
                f"Expected [rows, columns], at least one of each, not the shape {list(data.shape)}."
            )
        return cls(STRATEGIES[strategy](data, num_bins), dtype=data.dtype)

    @property
    def edges(self) -> Array:
        """Float64 [num_columns, num_bins + 1]."""
        return read_only(self._edges)

    @property
    def centres(self) -> Array:
        """Float64 [num_columns, num_bins]."""
        return read_only(self._centres)

    @property
    def num_columns(self) -> int:
        """The number of columns that it was fitted to."""
        return len(self._edges)

    @property
    def num_bins(self) -> int:
        """The number of bins of each column."""
        return int(self._centres.shape[1])

    @property
    def fingerprint(self) -> str:
        """A digest of all that decides the results."""
        return fingerprint(self.dtype.name, [self._edges])

    def __repr__(self) -> str:
        sizes = counted(self.num_columns, "column"), counted(self.num_bins, "bin")
        return f"Discretizer({', '.join(sizes)})"

    def encode(self, values: Any, *, columns: ColumnRange = None) -> Any:
        """Numbers as tokens. A value on one edge or several takes the uppermost of those bins.

        Args:
            values: [..., columns].
            columns: a slice, a range or (start, stop), if `values` has only those columns.

        Returns:
            int64 tokens of the same shape.

        Raises:
            ValueError: a value is NaN, or the last axis has another length.

        Example:
            >>> discretizer = rd.Discretizer.fit([[0.0], [4.0]], num_bins=4)
            >>> discretizer.encode([[0.5], [1.0], [9.0]]).tolist()
            [[0], [1], [3]]
        """
        edges, torch = self._edges[self._range(columns)], _torch_of(values)
        values = values.detach() if torch else _floats(values, "values")
        _check_shape("values", values, len(edges))
        if (missing := values != values).any():
            place = np.argwhere(as_array(missing, "values"))[0].tolist()
            raise ValueError(f"values{place} is NaN, which has no bin.")
        rows = values.reshape(-1, len(edges))
        if torch:
            narrow = values.is_floating_point() and values.dtype != torch.float64
            limits = thresholds(edges, np.float32 if narrow else np.float64)
            bounds = torch.tensor(limits, device=values.device)
            found = torch.searchsorted(bounds, rows.T.to(bounds.dtype).contiguous(), right=True)
            return found.T.contiguous().reshape(values.shape)
        bins = np.empty(rows.shape, np.int64)
        kernel.host.digitize(thresholds(edges, values.dtype), rows, bins)
        return bins.reshape(values.shape)

    def decode(self, tokens: Any, *, columns: ColumnRange = None) -> Any:
        """Tokens as numbers.

        Args:
            tokens: integers [..., columns].
            columns: a slice, a range or (start, stop), if `tokens` has only those columns.

        Returns:
            Their bins' centres, of `dtype`.

        Raises:
            ValueError: a token is outside the bins, or the last axis has another length.

        Example:
            >>> discretizer = rd.Discretizer.fit([[0.0], [4.0]], num_bins=4)
            >>> discretizer.decode([[0], [3]]).tolist()
            [[0.5], [3.5]]
        """
        centres, torch = self._centres[self._range(columns)].astype(self.dtype), _torch_of(tokens)
        tokens = tokens if torch else as_array(tokens, "tokens")
        if not str(tokens.dtype).removeprefix("torch.").startswith(("int", "uint")):
            raise TypeError(f"tokens must be integers, not {tokens.dtype}.")
        _check_shape("tokens", tokens, len(centres))
        tokens = tokens.long() if torch else tokens.astype(np.int64, copy=False)
        if (outside := (tokens < 0) | (tokens >= self.num_bins)).any():
            raise ValueError(f"Token {int(tokens[outside][0])} is outside {self.num_bins:,} bins.")
        if torch:
            table = torch.tensor(centres, device=tokens.device)
            return table[torch.arange(len(centres), device=tokens.device), tokens]
        return centres[np.arange(len(centres)), tokens]

    def expectation(self, probabilities: Any, *, columns: ColumnRange = None) -> Any:
        """Σ probability·centre over the bins. It doesn't normalize, and gradients pass.

        Args:
            probabilities: [..., columns, num_bins].
            columns: a slice, a range or (start, stop), if `probabilities` has only those columns.

        Returns:
            [..., columns].

        Raises:
            ValueError: the last two axes have other lengths.

        Example:
            >>> discretizer = rd.Discretizer.fit([[0.0], [4.0]], num_bins=4)
            >>> discretizer.expectation([[0.5, 0, 0, 0.5]]).tolist()
            [2.0]
        """
        centres, torch = self._centres[self._range(columns)], _torch_of(probabilities)
        weights: Any = probabilities if torch else _floats(probabilities, "probabilities")
        _check_shape("probabilities", weights, *centres.shape)
        if torch:
            narrow = weights.is_floating_point() and weights.dtype != torch.float64
            dtype = torch.float32 if narrow else torch.float64
            return (weights * torch.tensor(centres, dtype=dtype, device=weights.device)).sum(-1)
        return (weights * centres.astype(weights.dtype)).sum(-1)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one JSON file, whole or not at all.

        Args:
            path: the file. One that is there is replaced.

        Example:
            >>> discretizer = rd.Discretizer.fit([[0.0], [4.0]], num_bins=4)
            >>> discretizer.save("bins.json")
        """
        bins = {"dtype": self.dtype.name, "edges": self._edges.tolist()}
        save_document(path, _FORMAT, _VERSION, digest=self.fingerprint, **bins)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Discretizer":
        """Reads what `save` wrote.

        Args:
            path: the file.

        Returns:
            The discretizer.

        Raises:
            DataError: the file is damaged, or of a newer version.

        Example:
            >>> discretizer = rd.Discretizer.fit([[0.0], [4.0]], num_bins=4)
            >>> discretizer.save("bins.json")
            >>> rd.Discretizer.load("bins.json").num_bins
            4
        """
        with saved_document(path, _FORMAT, _VERSION) as document:
            loaded = cls(document["edges"], dtype=document["dtype"])
            if loaded.fingerprint != document["digest"]:
                raise ValueError("its edges don't match their digest")
            return loaded

    def _range(self, columns: ColumnRange) -> slice:
        if columns is None:
            return slice(None)
        if isinstance(columns, tuple) and len(columns) == 2:
            columns = slice(*columns)
        if not isinstance(columns, slice | range):
            raise TypeError(f"columns must be a slice, a range or (start, stop), not {columns!r}.")
        chosen, width = slice(columns.start, columns.stop, columns.step), self.num_columns
        if (
            not range(width)[chosen]
            or max(abs(x or 0) for x in (chosen.start, chosen.stop)) > width
        ):
            raise ValueError(f"{columns!r} is empty or outside {counted(width, 'column')}.")
        return chosen


def _torch_of(value: Any) -> Any:
    """PyTorch if `value` is a tensor, which it can be only once PyTorch is loaded."""
    torch = sys.modules.get("torch")
    return torch if torch and isinstance(value, torch.Tensor) else None


def _floats(value: Any, name: str) -> Array:
    array = as_array(value, name)
    if array.dtype == TEXT:
        raise TypeError(f"{name} must hold numbers, not text.")
    narrow = array.dtype in (np.float16, np.float32)
    return array.astype(np.float32 if narrow else np.float64, copy=False)


def _check_shape(name: str, value: Any, *last: int) -> None:
    if tuple(value.shape[-len(last) :]) != last:
        raise ValueError(
            f"{name} must have a shape that ends in {list(last)}, not {list(value.shape)}. "
            "columns= names a range of columns."
        )
