"""Windows of steps as sequences of tokens, for a Trajectory Transformer."""

import functools
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rwrl_data.core.arguments import whole_number
from rwrl_data.core.arrays import Array, offsets, read_only
from rwrl_data.core.bin_search import Grid
from rwrl_data.core.discretizer import Discretizer
from rwrl_data.core.episodes import Episodes
from rwrl_data.core.errors import counted
from rwrl_data.core.fingerprint import fingerprint
from rwrl_data.core.selection import Names
from rwrl_data.views.step_rows import StepRows
from rwrl_data.views.token_cache import read_cached, write_cached
from rwrl_data.views.view import View

# Part of every cache key. Raise it when the same data and settings would give other bytes.
_ENCODING = 1


class TokenWindow(NamedTuple):
    """Each field is [B, length × columns − 1]. `loss_mask` is true where the target is data."""

    inputs: Any
    targets: Any
    loss_mask: Any


def tokens(
    episodes: Episodes,
    discretizer: Discretizer,
    length: int,
    *,
    gamma: float = 0.99,
    keys: Names | None = None,
    cache: str | os.PathLike[str] | None = None,
) -> "Tokens":
    """A view of (inputs, targets, loss_mask): `length` encoded rows of `join`, end to end.

    A window starts at every step but an episode's last, and holds token 0 past the episode's end.
    `inputs` lack its last token and `targets` its first; both are int64.

    Args:
        gamma, keys: as for `join`. Pass what the discretizer was fitted with.
        cache: a folder that keeps the encoded data, keyed by its content and every setting.
    """
    steps = StepRows(episodes, gamma, keys)
    if not isinstance(discretizer, Discretizer):
        raise TypeError(f"Expected an rd.Discretizer, not a {type(discretizer).__name__}.")
    if discretizer.num_columns != steps.width:
        raise ValueError(
            f"The discretizer has {counted(discretizer.num_columns, 'column')}, but a step has "
            f"{steps.width:,}. Fit it to rd.join(episodes), with the same keys and gamma."
        )
    folder = None if cache is None else Path(cache).expanduser()
    return Tokens(steps, discretizer, whole_number("length", length), folder)


class Tokens(View[TokenWindow]):
    """See `tokens`. `columns` has a slice for observation, action, reward and reward_to_go."""

    def __init__(
        self, steps: StepRows, discretizer: Discretizer, length: int, cache: Path | None
    ) -> None:
        self.discretizer, self.columns = discretizer, steps.columns
        self.length, self.gamma = length, steps.gamma
        self._settings = {
            "view": "tokens",
            "length": length,
            "gamma": steps.gamma,
            "keys": [leaf.name for leaf in steps.observation],
            "discretizer": discretizer.fingerprint,
        }
        lengths = steps.episodes.lengths
        self._step_offsets, self._offsets = offsets(lengths), offsets(np.maximum(lengths - 1, 0))
        # Spare rows at the end let the last windows be read like any other.
        dtype = np.min_scalar_type(discretizer.num_bins - 1)
        self._rows = np.zeros((len(steps) + length, steps.width), dtype)
        encoded = self._rows[: len(steps)]
        if cache is None:
            _encode(steps, discretizer, encoded)
            return
        key = fingerprint((_ENCODING, self._settings, steps.episodes.fingerprint), [])
        if not read_cached(cache, key, encoded):
            _encode(steps, discretizer, encoded)
            write_cached(cache, key, encoded)

    @property
    def encoded(self) -> Array:
        """The tokens of every step, [steps, columns], in the smallest type that holds them."""
        return read_only(self._rows[: -self.length])

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def identity(self) -> dict[str, Any]:
        return {**self._settings, "data": self._fingerprint}

    def read(self, indices: Array) -> TokenWindow:
        rows, width = self._rows, self._rows.shape[1]
        following = self._offsets.searchsorted(indices, side="right")
        # Counted from the episode's end, where its last window has two steps.
        steps_left = self._offsets[following] - indices + 1
        firsts = self._step_offsets[following] - steps_left
        size = self.length * width
        overlapping: Array = np.ndarray(
            (len(rows) - self.length + 1, size), rows.dtype, rows, strides=rows.strides
        )
        windows, mask = overlapping[firsts], np.ones((len(indices), size - 1), bool)
        if len(short := np.flatnonzero(steps_left < self.length)):
            real = np.arange(size) < steps_left[short, None] * width
            windows[short] *= real
            mask[short] = real[:, 1:]
        return TokenWindow(windows[:, :-1].astype(np.int64), windows[:, 1:].astype(np.int64), mask)

    @functools.cached_property
    def _fingerprint(self) -> str:
        return fingerprint("tokens", [self._step_offsets, self.encoded])


def _encode(steps: StepRows, discretizer: Discretizer, out: Array) -> None:
    grid = Grid(discretizer.edges, np.dtype(np.float32))
    for start, rows in steps.chunks():
        if np.isnan(rows.max()):
            raise _nan_error(steps, start, rows)
        grid.find(rows, out[start : start + len(rows)])


def _nan_error(steps: StepRows, start: int, rows: Array) -> ValueError:
    # A NaN reward spoils every reward-to-go before it, so the other columns are blamed first.
    column, row = np.argwhere(np.isnan(rows.T))[0]
    bounds = offsets(steps.episodes.lengths)
    episode = bounds.searchsorted(start + row, side="right") - 1
    field = next(name for name, part in steps.columns._asdict().items() if column < part.stop)
    return ValueError(
        f"Episode {episode:,}, step {start + row - bounds[episode]:,}: column {column} ({field}) "
        "is NaN, which has no bin."
    )
