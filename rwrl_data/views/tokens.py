"""Windows of steps as sequences of tokens, for a Trajectory Transformer."""

import functools
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rwrl_data.core.episodes import Episodes
from rwrl_data.files.atomic import atomic_file
from rwrl_data.store import kernel
from rwrl_data.store.fixed import EpisodeIndex, FixedStore
from rwrl_data.store.gather import Gather, Output
from rwrl_data.store.layout import Column, Names
from rwrl_data.support.arguments import whole_number
from rwrl_data.support.arrays import Array, offsets, read_only
from rwrl_data.support.errors import counted
from rwrl_data.support.fingerprint import fingerprint
from rwrl_data.transforms.bins import thresholds
from rwrl_data.transforms.discretizer import Discretizer
from rwrl_data.views.keys import Starts
from rwrl_data.views.plans import Role, StartRule, WindowSpan
from rwrl_data.views.step_rows import StepRows
from rwrl_data.views.view import KeyedView

# Part of every cache key. Raise it when the same data and settings would give other bytes.
_ENCODING = 1
_CACHED_VALUES = 100_000


class TokenWindow(NamedTuple):
    """A sample of `rd.tokens`. Each field is [B, length × columns − 1].

    Attributes:
        inputs: the window's int64 tokens but the last.
        targets: all but the first.
        loss_mask: true where the target is data.

    Example:
        >>> episodes = rd.Episodes.example()
        >>> window = rd.tokens(episodes, rd.Discretizer.fit(rd.join(episodes)), 2)[0]
        >>> window.inputs[1:].tolist() == window.targets[:-1].tolist()
        True
    """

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
    """A view of `length` encoded rows of `join`, end to end, for a Trajectory Transformer.

    A window starts at every step but an episode's last, and holds token 0 past the episode's end.

    Args:
        episodes: the data.
        discretizer: fitted to `join(episodes)`, with the same `gamma` and `keys`.
        length: the steps in a window.
        gamma: γ of the reward-to-go.
        keys: the observation's leaves to keep; ':' separates levels. By default all.
        cache: a folder that keeps the encoded data, keyed by its content and every setting.

    Returns:
        `Tokens`, a view of `TokenWindow`s.

    Raises:
        ValueError: the discretizer has another number of columns, or a value is NaN.

    Example:
        >>> episodes = rd.Episodes.example()
        >>> discretizer = rd.Discretizer.fit(rd.join(episodes), num_bins=10)
        >>> rd.tokens(episodes, discretizer, length=3).sample(2).inputs.shape
        (2, 11)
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


class Tokens(KeyedView[TokenWindow]):
    """The view that `rd.tokens` gives.

    Attributes:
        columns: a step's slices for `observation`, `action`, `reward` and `reward_to_go`.
        discretizer, length, gamma: as they were given.

    Example:
        >>> episodes = rd.Episodes.example()
        >>> rd.tokens(episodes, rd.Discretizer.fit(rd.join(episodes)), 3).columns.action
        slice(1, 2, None)
    """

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
        dtype = np.min_scalar_type(discretizer.num_bins - 1)
        self._encoded = np.empty((len(steps), steps.width), dtype)
        if cache is None:
            _encode(steps, discretizer, self._encoded)
        else:
            key = fingerprint((_ENCODING, self._settings, steps.store.fingerprint()), [])
            if not _read_cached(cache, key, self._encoded):
                _encode(steps, discretizer, self._encoded)
                _write_cached(cache, key, self._encoded)
        # A store of its own, in which every step is a row and none closes an episode.
        lengths, self._span = steps.store.index.lengths, WindowSpan(length, pad=True)
        self._step_offsets = offsets(lengths)
        index: EpisodeIndex = steps.store.index._replace(
            first_rows=self._step_offsets[:-1], transition_counts=lengths
        )
        self._store = FixedStore(kernel.host, steps.store.layout, [self._encoded], index)
        whole_row = Output(0, (Column(0, 0, steps.width),), (steps.width,), dtype)
        self._gather = Gather([whole_row], [dtype])
        super().__init__(Starts(self._store, StartRule(needed=2)))

    @property
    def encoded(self) -> Array:
        """The tokens of every step, [steps, columns], in the smallest type that holds them."""
        return read_only(self._encoded)

    def identity(self) -> dict[str, Any]:
        return {**self._settings, "data": self._fingerprint}

    def _fetch(self, keys: Array, rng: Any) -> TokenWindow:
        store, width = self._store, self._encoded.shape[1]
        plan = self._span.plan(store, store.positions(keys))
        assert plan.masks
        is_real, size = plan.masks[Role.NOW], self.length * width
        [rows] = store.backend.gather(self._gather, store.slabs, (plan.now,), [is_real])
        windows, mask = rows.reshape(len(keys), size), np.ones((len(keys), size - 1), bool)
        if len(short := np.flatnonzero(~is_real[:, -1])):
            mask[short] = is_real[short].repeat(width, axis=1)[:, 1:]
        return TokenWindow(windows[:, :-1].astype(np.int64), windows[:, 1:].astype(np.int64), mask)

    @functools.cached_property
    def _fingerprint(self) -> str:
        return fingerprint("tokens", [self._step_offsets, self.encoded])


def _encode(steps: StepRows, discretizer: Discretizer, out: Array) -> None:
    bounds, size = thresholds(discretizer.edges, np.float32), _CACHED_VALUES // steps.width + 1
    for start in range(0, len(steps), size):
        rows = steps.read(start, start + size)
        if np.isnan(rows.max()):
            raise _nan_error(steps, start, rows)
        kernel.host.digitize(bounds, rows, out[start : start + size])


def _nan_error(steps: StepRows, start: int, rows: Array) -> ValueError:
    # A NaN reward spoils every reward-to-go before it, so the other columns are blamed first.
    column, row = np.argwhere(np.isnan(rows.T))[0]
    bounds = offsets(steps.store.catalog.lengths)
    episode = bounds.searchsorted(start + row, side="right") - 1
    field = next(name for name, part in steps.columns._asdict().items() if column < part.stop)
    return ValueError(
        f"Episode {episode:,}, step {start + row - bounds[episode]:,}: column {column} ({field}) "
        "is NaN, which has no bin."
    )


def _read_cached(folder: Path, key: str, out: Array) -> bool:
    """Fills `out` from the key's file. False if that is absent, damaged or another key's."""
    try:
        with (folder / f"{key}.tokens").open("rb") as file:
            digest = file.readline(100)
            whole = file.readinto(out.reshape(-1).data) == out.nbytes and not file.read(1)
    except FileNotFoundError:
        return False
    return whole and digest == _digest(key, out)


def _write_cached(folder: Path, key: str, tokens: Array) -> None:
    with atomic_file(folder / f"{key}.tokens") as file:
        file.write(_digest(key, tokens))
        file.write(tokens.reshape(-1).data)


def _digest(key: str, tokens: Array) -> bytes:
    return f"{fingerprint(key, [tokens])}\n".encode()
