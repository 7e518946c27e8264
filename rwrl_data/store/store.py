"""What plans need from a store of experience."""

import abc
import contextlib
from typing import NamedTuple

import numpy as np

from rwrl_data.store.backend import Backend, Columns, Tensor
from rwrl_data.store.layout import Layout, Leaf
from rwrl_data.support.arrays import Array
from rwrl_data.support.threads import Lock


class Room(NamedTuple):
    """`Positions.before` and `left`, counted as the store's keys count."""

    before: Tensor
    left: Tensor


class Positions(abc.ABC):
    """Each transition's row, and its position within its episode. Values are computed on demand."""

    rows: Tensor  # The row of each transition's observation.

    @abc.abstractmethod
    def rows_at(self, offsets: Tensor) -> Tensor:
        """The rows `offsets` steps later. The offsets [B, ...] lie within [-`before`, `left`]."""

    @property
    @abc.abstractmethod
    def before(self) -> Tensor:
        """The number of the episode's earlier transitions that are held."""

    @property
    @abc.abstractmethod
    def left(self) -> Tensor:
        """The number of the episode's transitions from this one on."""

    @property
    def is_step(self) -> Tensor:
        """False at a closing row."""
        return self.left > 0

    @property
    def is_first(self) -> Tensor:
        return self.timestep == 0

    @property
    def observations_ahead(self) -> Tensor:
        """How many later observations are known: `left`, or one less without a final one."""
        return self.left

    @property
    @abc.abstractmethod
    def timestep(self) -> Tensor: ...

    @property
    @abc.abstractmethod
    def episode_index(self) -> Tensor: ...

    @property
    @abc.abstractmethod
    def episode_ended(self) -> Tensor: ...

    @abc.abstractmethod
    def sums_to_go(self, leaf: Leaf, offsets: Tensor, gamma: float) -> Tensor:
        """x[t] + γ·x[t + 1] + … to the episode's end, from `offsets` steps on.

        It is float32, with a last axis of the leaf's width. At a closing row it means nothing.
        """


class Store(abc.ABC):
    """Packed rows, and the knowledge of which follows which.

    A row holds observation[t], action[t], reward[t] and discount[t]. An episode closes with one
    more row (see `Closing`). A *key* names one transition for good, also once it is evicted.
    The memory of the slabs never moves, and lives as long as anything refers to it.
    """

    backend: Backend
    layout: Layout
    slabs: tuple[Tensor, ...]
    successors: Tensor | None = None  # The row that follows each. None: the next in the slab.

    is_fixed = True
    version = 0  # It rises whenever the content changes.
    # Readers hold it from choosing keys until they have gathered, and writers while they write.
    lock: Lock = contextlib.nullcontext()

    @property
    @abc.abstractmethod
    def num_transitions(self) -> int: ...

    @property
    @abc.abstractmethod
    def transition_counts(self) -> Tensor:
        """The number of transitions of each episode."""

    def keys(self, numbers: Tensor) -> Tensor:
        """The keys of the transitions that have these numbers now, counted in time order."""
        return numbers

    @abc.abstractmethod
    def positions(self, keys: Tensor) -> Positions: ...

    def with_every_step(self) -> "Store":
        """The same rows, with a key also for a last step that has no next observation."""
        return self

    def with_every_row(self, across_episodes: bool) -> "Store":
        """The same rows, with a key also for each closing row, which so counts as a transition.

        With `across_episodes`, `transition_counts` and `room` take each lane, or all fixed data, as
        one episode. `positions` always tells of the true episodes.
        """
        raise NotImplementedError

    def keys_from(self, keys: Tensor, count: int) -> Tensor:
        """[keys, count]: each key, and those that follow it."""
        return keys[:, None] + self.backend.arange(count)

    def room(self, keys: Array) -> Room:
        positions = self.positions(keys)
        return Room(positions.before, positions.left)

    def holds(self, keys: Array) -> Array:
        """A mask of the keys that are not evicted. All must be keys that the store once gave."""
        return np.ones(keys.shape, bool)

    def following(self, rows: Tensor) -> Tensor:
        """The rows at which the transitions that start at `rows` end."""
        if self.successors is None:
            return rows + self.backend.one
        return self.backend.take(self.successors, rows)

    @property
    def reward_slab(self) -> Tensor:
        """Two columns: the rewards and the discounts."""
        return self.slabs[self.layout.reward_slab]

    def columns(self, leaf: Leaf) -> Columns:
        slab, start, stop = self.layout.columns[leaf.path]
        return self.slabs[slab], start, stop

    def fingerprint(self) -> str:
        """A digest of the content."""
        raise NotImplementedError

    def state_digest(self) -> str:
        """The digest in a loader's state. A store may give a cheaper one than `fingerprint`."""
        return self.fingerprint()

    def leaf(self, leaf: Leaf) -> Array:
        """Every row of one leaf, without a copy."""
        return self.layout.view(self.slabs, leaf)


class Source:
    """What views are made of: `Episodes`, or a `ReplayBuffer`."""

    def __init__(self, store: Store) -> None:
        self._store = store

    @property
    def num_transitions(self) -> int:
        """The number of transitions that are held."""
        return self._store.num_transitions

    @property
    def transition_counts(self) -> Array:
        """Each episode's number of transitions, which is its number of samples in `transitions`."""
        with self._store.lock:
            counts: Array = self._store.transition_counts.copy()
        return counts

    @property
    def layout(self) -> Layout:
        """The leaves of a step, each with its `name`, `shape` and `dtype`."""
        return self._store.layout

    @property
    def fingerprint(self) -> str:
        """A digest of the steps. It reads them all."""
        with self._store.lock:
            return self._store.fingerprint()


def store_of(source: object) -> Store:
    if not isinstance(source, Source):
        raise TypeError(
            f"Expected Episodes or a ReplayBuffer, not a {type(source).__name__}. "
            "Make them with rd.load(path) or rd.Episodes.from_episodes(...)."
        )
    return source._store
