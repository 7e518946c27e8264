"""Which samples a view has. A sampler picks among them, and gets keys for a plan to read."""

import abc
import contextlib
import os
from typing import Any

import numpy as np

from rwrl_data.store import kernel
from rwrl_data.store.backend import Runs
from rwrl_data.store.store import GrowingStore, Store
from rwrl_data.support.arrays import Array
from rwrl_data.support.threads import Lock
from rwrl_data.views.plans import StartRule

Rng = np.random.Generator | np.random.SeedSequence | int | None

_REJECTION_ROUNDS = 8
_unseeded: list[np.random.Generator] = []
if hasattr(os, "register_at_fork"):  # A forked child must not repeat its parent's draws.
    os.register_at_fork(after_in_child=_unseeded.clear)


def generator(rng: Rng) -> np.random.Generator:
    """`np.random.default_rng`. Seeding costs more than a batch, so None is seeded only once."""
    if rng is not None:
        return rng if isinstance(rng, np.random.Generator) else np.random.default_rng(rng)
    if not _unseeded:
        _unseeded.append(np.random.default_rng())
    return _unseeded[0]


class SampleTracker(abc.ABC):
    """Follows a view's samples as they come and go, for a sampler that weighs each one.

    A *sample id* names one sample for good. Its low bits, under `mask`, are the sample's index in
    a sum tree of `capacity` leaves. A later sample may take that index over.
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


class KeySpace(abc.ABC):
    """The samples that a view has now.

    A sample's *index* is its number among them, and shifts as a store evicts. Its *key* doesn't.
    """

    is_fixed = True
    lock: Lock = contextlib.nullcontext()

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @property
    def version(self) -> int:
        """A number that changes whenever the samples do."""
        return 0

    def at(self, indices: Array) -> Array:
        """The keys of the samples that have these indices now."""
        return indices

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """The uniform sampler: keys drawn with replacement. There are none if it is empty."""
        size = len(self)
        return self.at(kernel.host.draw(rng, size, count if size else 0))

    def holds(self, keys: Array) -> Array:
        """A mask: which of these keys of the store name one of the samples now."""
        return np.ones(keys.shape, bool)

    def tracker(self) -> SampleTracker:
        if not self.is_fixed:
            raise TypeError("The view's indices shift as it changes, so they name no sample.")
        return _ListTracker(self, self.at(np.arange(len(self), dtype=np.int64)))


class AllTransitions(KeySpace):
    rule = StartRule()

    def __init__(self, store: Store) -> None:
        self.store, self.is_fixed = store, store.is_fixed

    def __len__(self) -> int:
        return self.store.num_transitions

    @property
    def lock(self) -> Lock:  # type: ignore[override]
        return self.store.lock

    @property
    def version(self) -> int:
        return self.store.version

    def at(self, indices: Array) -> Array:
        return self.store.keys(indices)

    def holds(self, keys: Array) -> Array:
        return self.store.holds(keys)

    def tracker(self) -> SampleTracker:
        if isinstance(self.store, GrowingStore):
            return _RingTracker(self, self.store)
        return super().tracker()


class Starts(AllTransitions):
    """The transitions that a rule admits."""

    def __init__(self, store: Store, rule: StartRule) -> None:
        super().__init__(store)
        self.rule = rule
        self._counted: tuple[int, Runs, Array] | None = None

    def __len__(self) -> int:
        ends = self.runs()[0].ends
        return int(ends[-1]) if len(ends) else 0

    def at(self, indices: Array) -> Array:
        samples, firsts = self.runs()
        episodes, steps = self.rule.locate(self.store.backend, samples, indices)
        return super().at(firsts.take(episodes) + steps)

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        store, found = self.store, np.empty(0, np.int64)
        # Counting anew after each added step would scan the episodes. Rejection doesn't.
        if not store.is_fixed and store.num_transitions:
            for _ in range(_REJECTION_ROUNDS):
                size = 2 * count * min(self.rule.stride, 32)
                tried = store.keys(rng.integers(store.num_transitions, size=size))
                found = np.append(found, tried[self.rule.admits(store.positions(tried))])
                if len(found) >= count:
                    return found[:count]
        return self.at(rng.integers(len(self), size=count)) if len(self) else found

    def holds(self, keys: Array) -> Array:
        held = super().holds(keys)
        held[held] = self.rule.has_room(self.store.positions(keys[held]))
        return held

    def runs(self) -> tuple[Runs, Array]:
        """Each episode's samples, and the number of its first transition."""
        with self.lock:
            if self._counted is None or self._counted[0] != self.version:
                backend, transitions = self.store.backend, self.store.transition_counts
                samples = Runs.of(backend, self.rule.counts(backend, transitions))
                self._counted = self.version, samples, transitions.cumsum() - transitions
            return self._counted[1:]


class ChosenKeys(KeySpace):
    """Some keys of another space, in any order, for as long as that space has their samples."""

    def __init__(self, whole: KeySpace, keys: Array) -> None:
        self._whole, self.is_fixed, self._chosen = whole, whole.is_fixed, keys
        self._held: tuple[int, Array] | None = None

    def __len__(self) -> int:
        return len(self._keys())

    @property
    def lock(self) -> Lock:  # type: ignore[override]
        return self._whole.lock

    @property
    def version(self) -> int:
        return self._whole.version

    def at(self, indices: Array) -> Array:
        return self._keys().take(indices)

    def holds(self, keys: Array) -> Array:
        return self._whole.holds(keys)

    def tracker(self) -> SampleTracker:
        # In a store that grows, a key that names no sample yet may do so later.
        return _ListTracker(self, self._keys() if self.is_fixed else self._chosen)

    def _keys(self) -> Array:
        with self.lock:
            if self._held is None or self._held[0] != self.version:
                self._held = self.version, self._chosen[self.holds(self._chosen)]
            return self._held[1]


class _ListTracker(SampleTracker):
    """For samples whose keys are all known at the start. An id is an index into that list."""

    def __init__(self, space: KeySpace, keys: Array) -> None:
        super().__init__(len(keys))
        self._space, self._keys = space, keys

    def changes(self) -> tuple[Array, Array]:
        before = np.zeros(self.capacity, bool) if self._seen is None else self._seen
        self._seen = held = self._held()
        return np.flatnonzero(before & ~held), np.flatnonzero(held & ~before)

    def ids(self) -> Array:
        return np.flatnonzero(self._held())

    def keys_of(self, ids: Array) -> Array:
        return self._keys.take(ids)

    def _held(self) -> Array:
        space = self._space
        return np.ones(self.capacity, bool) if space.is_fixed else space.holds(self._keys)


class _RingTracker(SampleTracker):
    """For a buffer. An id is a transition's key, whose low bits are its row."""

    def __init__(self, space: AllTransitions, store: GrowingStore) -> None:
        super().__init__(store.ring_rows)
        self._space, self._store = space, store

    def changes(self) -> tuple[Array, Array]:
        store, rule, mark = self._store, self._space.rule, self._seen
        self._seen = store.mark()
        gone = np.empty(0, np.int64) if mark is None else store.evicted_since(mark)
        # A new transition may complete a sample that starts before it.
        keys = store.added_since(mark, earlier=rule.needed - 1)
        if rule == StartRule():
            return gone, keys
        if mark is not None:
            # Evicting an episode's first steps takes away what the next windows need before them,
            # and moves all of its strided starts.
            cut = store.oldest_episodes(rule.preceded if rule.stride == 1 else self.capacity)
            keys = np.concatenate([cut, keys])
        is_sample = rule.admits(store.positions(keys))
        return np.concatenate([gone, keys[~is_sample]]), keys[is_sample]

    def ids(self) -> Array:
        return self._space.at(np.arange(len(self._space), dtype=np.int64))


def starts_in(store: Store, rule: StartRule) -> KeySpace:
    return AllTransitions(store) if rule == StartRule() else Starts(store, rule)
