"""Following a view's samples as they come and go, for a sampler that weighs each one."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rwrl_data.store.lanes import GrowingStore
from rwrl_data.support.arrays import Array
from rwrl_data.views.plans import StartRule


class SampleTracker(abc.ABC):
    """A *sample id* names one sample for good. Its low bits, under `mask`, are the sample's index
    in a sum tree of `capacity` leaves. A later sample may take that index over.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.mask = np.array((1 << max(capacity, 1).bit_length()) - 1, np.int64)
        self._seen: Any = None  # What `changes` last saw. It is replaced, never written to.

    @abc.abstractmethod
    def changes(self) -> tuple[Array, Array]:
        """The ids of the samples that are gone since the last call, and of those that are new.

        The gone ids may include unknown ones, and the new ids may repeat known ones.
        """

    @abc.abstractmethod
    def ids(self) -> Array:
        """The ids of all samples, in the view's order."""

    def keys_of(self, ids: Array) -> Array:
        """The keys by which the view fetches these samples."""
        return ids


class ListTracker(SampleTracker):
    """For samples whose keys are all known at the start. An id is an index into that list.

    `holds` gives a mask of the keys that name a sample now. Without it, all do.
    """

    def __init__(self, keys: Array, holds: Callable[[Array], Array] | None) -> None:
        super().__init__(len(keys))
        self._keys, self._holds = keys, holds

    def changes(self) -> tuple[Array, Array]:
        before = np.zeros(self.capacity, bool) if self._seen is None else self._seen
        self._seen = held = self._held()
        return np.flatnonzero(before & ~held), np.flatnonzero(held & ~before)

    def ids(self) -> Array:
        return np.flatnonzero(self._held())

    def keys_of(self, ids: Array) -> Array:
        return self._keys.take(ids)

    def _held(self) -> Array:
        return self._holds(self._keys) if self._holds else np.ones(self.capacity, bool)


class LaneTracker(SampleTracker):
    """For a buffer. An id is the sample's key. `all_keys` lists them in the view's order."""

    def __init__(self, store: GrowingStore, rule: StartRule, all_keys: Callable[[], Array]) -> None:
        super().__init__(store.ring_rows)
        self._store, self._rule, self._all_keys = store, rule, all_keys

    def changes(self) -> tuple[Array, Array]:
        store, rule, mark = self._store, self._rule, self._seen
        self._seen = now = store.snapshot()
        gone = np.empty(0, np.int64) if mark is None else store.evicted_since(mark)
        # A new transition may complete a sample that starts before it.
        keys = store.added_since(mark, earlier=rule.needed - 1)
        if rule == StartRule():
            return gone, keys
        if rule.preceded and mark is not None:
            # Evicting an episode's first steps takes away what the next windows need before them.
            stops = np.minimum(store.oldest_episodes()[1], now.oldest + rule.preceded)
            keys = np.concatenate([store.keys_between(now.oldest, stops), keys])
        is_sample = rule.admits(store.room(keys))
        return np.concatenate([gone, keys[~is_sample]]), keys[is_sample]

    def ids(self) -> Array:
        return self._all_keys()


class _CutEpisodes(NamedTuple):
    """For each lane, its oldest episode if that has lost steps. Otherwise the ranges are empty."""

    began: Array  # The number of its first transition, which tells it from any other episode.
    stops: Array
    phases: Array  # Its samples start at phase + k·stride, for k from `lows` up to `highs`.
    lows: Array
    highs: Array


class StridedLaneTracker(SampleTracker):
    """Each step that an episode loses moves all of its strided samples, by less than a stride.

    They keep their ids and so their weights, or one added step would cost as much as the episode
    is long. Such a sample, at its lane's number n, has the id 2·key(n // stride) + 1, where key(n)
    is the key of that number. Any other sample has the id 2·key(n).
    """

    def __init__(self, store: GrowingStore, rule: StartRule, all_keys: Callable[[], Array]) -> None:
        super().__init__(2 * store.ring_rows)
        self._store, self._rule, self._all_keys = store, rule, all_keys

    def changes(self) -> tuple[Array, Array]:
        store, cut = self._store, self._cut_episodes()
        mark, was = self._seen or (None, cut._replace(highs=cut.lows))
        # A new tracker, so that a copy of this one shares nothing that changes.
        whole = LaneTracker(store, self._rule, self._all_keys)
        whole._seen, self._seen = mark, (store.snapshot(), cut)
        gone, new = whole.changes()
        is_same, oldest = cut.began == was.began, store.oldest()
        newly_cut = store.keys_between(oldest, np.where(is_same, oldest, cut.stops))
        kept_low = np.where(is_same, np.clip(cut.lows, was.lows, was.highs), was.highs)
        kept_high = np.clip(cut.highs, kept_low, was.highs)
        new_low = np.where(is_same, np.clip(was.highs, cut.lows, cut.highs), cut.lows)
        moved_out = store.keys_between(was.lows, kept_low), store.keys_between(kept_high, was.highs)
        moved_in = store.keys_between(new_low, cut.highs)
        lanes, numbers = store.numbers_of(new)
        return (
            np.concatenate([2 * gone, 2 * newly_cut, *(2 * keys + 1 for keys in moved_out)]),
            np.concatenate([2 * new[numbers >= cut.stops[lanes]], 2 * moved_in + 1]),
        )

    def ids(self) -> Array:
        store, keys = self._store, self._all_keys()
        lanes, numbers = store.numbers_of(keys)
        is_moving = numbers < self._cut_episodes().stops[lanes]
        return np.where(
            is_moving, 2 * store.keys_in(lanes, numbers // self._rule.stride) + 1, 2 * keys
        )

    def keys_of(self, ids: Array) -> Array:
        lanes, ks = self._store.numbers_of(ids >> 1)
        moved = self._store.keys_in(lanes, ks * self._rule.stride + self._seen[1].phases[lanes])
        return np.where(ids & 1, moved, ids >> 1)

    def _cut_episodes(self) -> _CutEpisodes:
        store, rule, oldest = self._store, self._rule, self._store.oldest()
        began, stops = store.oldest_episodes()
        is_cut = began < oldest
        stops = np.where(is_cut, stops, oldest)
        lows, phases = np.divmod(oldest + rule.first, rule.stride)
        highs = lows + rule.counts(store.backend, stops - oldest)
        return _CutEpisodes(np.where(is_cut, began, -2), stops, phases, lows, highs)
