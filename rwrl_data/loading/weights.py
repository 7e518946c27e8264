"""Draws by fixed weights: a number for each sample, or episodes that are equally likely."""

import abc
import functools
from typing import Any

import numpy as np

from rwrl_data.store.store import Store, store_of
from rwrl_data.store.sum_tree import sum_tree
from rwrl_data.support.arrays import TEXT, Array, as_array
from rwrl_data.support.errors import counted
from rwrl_data.support.fingerprint import fingerprint
from rwrl_data.views.keys import Starts
from rwrl_data.views.view import View, record_of

_CHOICES = 'weights must be a number for each sample, or "episode"'


class Weights(abc.ABC):
    """A distribution over a view's indices."""

    @property
    @abc.abstractmethod
    def identity(self) -> str:
        """What a saved state must agree with."""

    @abc.abstractmethod
    def indices(self, fractions: Array) -> Array:
        """A draw for each of these uniform numbers in [0, 1)."""


def checked_weights(weights: Any, view: View[Any]) -> Weights:
    """What `weights=` of `rd.batches` asks for."""
    if isinstance(weights, str | bytes):
        if weights != "episode":
            raise ValueError(f"{_CHOICES}, not {weights!r}.")
        return EpisodeWeights(view)
    if not view.is_fixed:
        raise ValueError(
            f"The samples of {view!r} change, so an array can't have a weight for each. Write "
            'weights="episode", or draw with rd.Prioritized(view), which follows a buffer.'
        )
    try:
        values = as_array(weights, "weights")
    except TypeError:
        raise TypeError(
            f"{_CHOICES}, but this {type(weights).__name__} holds other values."
        ) from None
    if values.dtype == TEXT:
        raise TypeError(f"{_CHOICES}, not an array of text.")
    if values.shape != (len(view),):
        raise ValueError(
            f"weights has the shape {list(values.shape)}, but the view has "
            f"{counted(len(view), 'sample')}. Give one number for each, in the view's order. For "
            "transitions weighted by episode, write np.repeat(weights, episodes.transition_counts)."
        )
    if len(bad := np.flatnonzero(~np.isfinite(values) | (values < 0))):
        raise ValueError(
            f"weights[{bad[0]}] is {values[bad[0]]}, but each must be finite and at least 0. "
            "Give 0 to a sample that should never be drawn."
        )
    if len(values) and not values.any():
        raise ValueError("weights are all 0, so nothing can be drawn. Make at least one above 0.")
    return SampleWeights(values)


class SampleWeights(Weights):
    def __init__(self, values: Array) -> None:
        self._tree = sum_tree(len(values))
        # Dividing by the largest keeps the sums finite.
        scaled = np.divide(values, values.max(initial=0), dtype=np.float64)
        self._tree.set(np.arange(len(values), dtype=np.int64), scaled)

    @functools.cached_property
    def identity(self) -> str:
        return fingerprint("weights", [self._tree.values])

    def indices(self, fractions: Array) -> Array:
        return self._tree.find(fractions)[0]


class EpisodeWeights(Weights):
    """Draws one of the episodes that have a sample, and then one of its samples.

    A sample belongs to the episode of the step that its key names.
    """

    identity = "episode"

    def __init__(self, view: View[Any]) -> None:
        self._view, self._record = view, record_of(view)
        source, span, *_ = self._record
        if span is not None:
            self._store: Store = span.store_for(store_of(source))
        elif isinstance(source._space, Starts):  # As that of `rd.tokens` is.
            self._store = source._space.store
        else:
            raise ValueError(
                f'weights="episode" needs a view of steps, such as rd.transitions gives, and '
                f"{view!r} knows no episodes. Give a number for each sample instead."
            )
        self._grouped: tuple[int, Array | None, Array, Array] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return EpisodeWeights, (self._view,)

    def indices(self, fractions: Array) -> Array:
        with self._view._space.lock:
            if self._grouped is None or self._grouped[0] != self._view.version:
                order, counts = self._group()
                counts = counts[counts > 0]
                self._grouped = self._view.version, order, counts.cumsum() - counts, counts
            _, order, firsts, counts = self._grouped
        if not len(counts):
            raise ValueError(f"There is nothing to draw from: {self._view!r} is empty.")
        # The whole part picks the episode, and the rest is uniform again.
        scaled = fractions * len(counts)
        episodes = scaled.astype(np.int64)
        within = ((scaled - episodes) * counts.take(episodes)).astype(np.int64)
        places: Array = firsts.take(episodes) + within
        return places if order is None else order.take(places)

    def _group(self) -> tuple[Array | None, Array]:
        """The indices sorted by episode, or None if they are so already; each episode's count."""
        source, span, *_ = self._record
        store, size = self._store, len(self._view)
        if not size:
            return None, np.zeros(0, np.int64)
        if self._record.subsets:
            episodes = self._episodes_at(np.arange(size, dtype=np.int64))
            return episodes.argsort(kind="stable"), np.bincount(episodes)
        if span is not None and store is store_of(source):
            return None, span.starts.counts(store.backend, store.transition_counts)
        return None, np.diff(self._first_indices(size), append=size)

    def _first_indices(self, size: int) -> Array:
        """Where each episode's samples begin. By bisection, since a buffer asks after each step."""
        known = np.array([0, size - 1], np.int64)
        episodes = self._episodes_at(known)
        while True:
            differs = episodes[:-1] != episodes[1:]
            gaps = np.flatnonzero(differs & (np.diff(known) > 1))
            if not len(gaps):
                return np.append(0, known[1:][differs])
            middles = (known[gaps] + known[gaps + 1]) // 2
            known = np.insert(known, gaps + 1, middles)
            episodes = np.insert(episodes, gaps + 1, self._episodes_at(middles))

    def _episodes_at(self, indices: Array) -> Array:
        episodes: Array = self._store.positions(self._view._space.at(indices)).episode_index
        return episodes
