"""Which samples a view has. A sampler picks among them, and gets keys for a plan to read."""

import abc
import contextlib
import os

import numpy as np

from rwrl_data.store import kernel
from rwrl_data.store.backend import Runs
from rwrl_data.store.store import GrowingStore, Store
from rwrl_data.support.arrays import Array
from rwrl_data.support.locks import Lock
from rwrl_data.views.plans import StartRule
from rwrl_data.views.seats import NO_TICKETS, Seating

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


class KeySpace(abc.ABC):
    """A view's samples, numbered in time order. Indices shift as a store evicts; keys don't."""

    is_fixed = True
    lock: Lock = contextlib.nullcontext()

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @property
    def version(self) -> int:
        """It differs whenever the samples do."""
        return 0

    def at(self, indices: Array) -> Array:
        """The keys of the samples that have these indices now."""
        return indices

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """The uniform sampler: keys drawn with replacement. There are none if it is empty."""
        size = len(self)
        return self.at(kernel.host.draw(rng, size, count if size else 0))

    def holds(self, keys: Array) -> Array:
        """Which of these keys, which are its store's, name a sample now."""
        return np.ones(keys.shape, bool)

    def seating(self) -> Seating:
        if not self.is_fixed:
            raise TypeError("The view's indices shift as it changes, so they name no sample.")
        return _ListedSeating(self, self.at(np.arange(len(self), dtype=np.int64)))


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
        keys: Array = self.store.keys(indices)
        return keys

    def holds(self, keys: Array) -> Array:
        return self.store.holds(keys)

    def seating(self) -> Seating:
        if isinstance(self.store, GrowingStore):
            return _RowSeating(self, self.store)
        return super().seating()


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
                found = np.append(found, tried[self.rule.admits(store.places(tried))])
                if len(found) >= count:
                    return found[:count]
        return self.at(rng.integers(len(self), size=count)) if len(self) else found

    def holds(self, keys: Array) -> Array:
        held = super().holds(keys)
        held[held] = self.rule.has_room(self.store.places(keys[held]))
        return held

    def runs(self) -> tuple[Runs, Array]:
        """Each episode's samples, and the number of its first transition."""
        with self.lock:
            if self._counted is None or self._counted[0] != self.version:
                backend, transitions = self.store.backend, self.store.transition_counts
                samples = Runs.of(backend, self.rule.counts(backend, transitions))
                self._counted = self.version, samples, transitions.cumsum() - transitions
            return self._counted[1:]


class Chosen(KeySpace):
    """Some keys of another space, in any order, for as long as that holds them."""

    def __init__(self, whole: KeySpace, keys: Array) -> None:
        self._whole, self.is_fixed, self.chosen = whole, whole.is_fixed, keys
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

    def seating(self) -> Seating:
        return _ListedSeating(self, self.chosen)

    def _keys(self) -> Array:
        with self.lock:
            if self._held is None or self._held[0] != self.version:
                self._held = self.version, self.chosen[self.holds(self.chosen)]
            return self._held[1]


class _ListedSeating(Seating):
    """For samples that are all known at the start. A ticket is a place in their list."""

    def __init__(self, space: KeySpace, keys: Array) -> None:
        super().__init__(len(keys))
        self._space, self._keys = space, keys

    def changes(self) -> tuple[Array, Array]:
        before = np.zeros(self.seats, bool) if self._seen is None else self._seen
        self._seen = held = self._held()
        return np.flatnonzero(before & ~held), np.flatnonzero(held & ~before)

    def tickets(self) -> Array:
        return np.flatnonzero(self._held())

    def store_keys(self, tickets: Array) -> Array:
        return self._keys.take(tickets)

    def _held(self) -> Array:
        return np.ones(self.seats, bool) if self._space.is_fixed else self._space.holds(self._keys)


class _RowSeating(Seating):
    """A ticket is a transition's key, and its seat is its row."""

    def __init__(self, space: AllTransitions, store: GrowingStore) -> None:
        super().__init__(store.ring_rows)
        self._space, self._store = space, store

    def changes(self) -> tuple[Array, Array]:
        store, rule, mark = self._store, self._space.rule, self._seen
        self._seen = store.mark()
        left = NO_TICKETS if mark is None else store.evicted_since(mark)
        # A new transition may complete a sample that starts before it.
        keys = store.added_since(mark, earlier=rule.needed - 1)
        if rule == StartRule():
            return left, keys
        if mark is not None:
            # Eviction takes the room before some samples, and shifts the strides of all.
            cut = store.oldest_episodes(rule.preceded if rule.stride == 1 else self.seats)
            keys = np.concatenate([cut, keys])
        is_sample = rule.admits(store.places(keys))
        return np.concatenate([left, keys[~is_sample]]), keys[is_sample]

    def tickets(self) -> Array:
        return self._space.at(np.arange(len(self._space), dtype=np.int64))


def starts_in(store: Store, rule: StartRule) -> KeySpace:
    return AllTransitions(store) if rule == StartRule() else Starts(store, rule)
