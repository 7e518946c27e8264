"""Which samples a view has. A sampler picks among them, and gets keys for a plan to read."""

import abc
import contextlib
import os

import numpy as np

from rwrl_data.store import kernel
from rwrl_data.store.backend import Runs
from rwrl_data.store.lanes import GrowingStore
from rwrl_data.store.store import Store
from rwrl_data.support.arrays import Array
from rwrl_data.support.threads import Lock
from rwrl_data.views.plans import StartRule
from rwrl_data.views.trackers import LaneTracker, ListTracker, SampleTracker, StridedLaneTracker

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

    def all_keys(self) -> Array:
        return self.at(np.arange(len(self), dtype=np.int64))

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
        return ListTracker(self.all_keys(), None)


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
            kind = LaneTracker if self.rule.stride == 1 else StridedLaneTracker
            return kind(self.store, self.rule, self.all_keys)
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
                found = np.append(found, tried[self.rule.admits(store.room(tried))])
                if len(found) >= count:
                    return found[:count]
        return self.at(rng.integers(len(self), size=count)) if len(self) else found

    def holds(self, keys: Array) -> Array:
        held = super().holds(keys)
        held[held] = self.rule.has_room(self.store.room(keys[held]))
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
        if self.is_fixed:
            return ListTracker(self._keys(), None)
        return ListTracker(self._chosen, self.holds)  # A key may come to name a sample later.

    def _keys(self) -> Array:
        with self.lock:
            if self._held is None or self._held[0] != self.version:
                self._held = self.version, self._chosen[self.holds(self._chosen)]
            return self._held[1]


def starts_in(store: Store, rule: StartRule) -> KeySpace:
    return AllTransitions(store) if rule == StartRule() else Starts(store, rule)
