"""What a view needs from a store of experience."""

import abc
from collections.abc import Sequence
from typing import NamedTuple

from rwrl_data.core.arrays import Array
from rwrl_data.core.layout import Layout


class Places(NamedTuple):
    """Where transitions stand in their episodes."""

    episode_index: Array
    timestep: Array
    transitions_before: Array  # In the same episode, and still held.
    transitions_left: Array  # This one included.
    episode_ended: Array


class Source(abc.ABC):
    """Transitions, numbered in time order, on packed rows.

    Row r holds observation[t], action[t], reward[t] and discount[t], and row r + 1 the next step,
    modulo the number of rows. An episode closes with one more row: its final observation, its last
    action again, and a reward and a discount of 0.
    """

    layout: Layout
    blocks: Sequence[Array]
    is_fixed = True
    version = 0  # It rises whenever the content changes.

    @property
    @abc.abstractmethod
    def num_transitions(self) -> int: ...

    @property
    @abc.abstractmethod
    def transition_counts(self) -> Array:
        """The number of transitions of each episode."""

    @abc.abstractmethod
    def rows_of(self, transitions: Array) -> Array:
        """The row at which each of these transitions starts."""

    @abc.abstractmethod
    def places_of(self, transitions: Array) -> Places: ...

    @abc.abstractmethod
    def returns_to_go(self, transitions: Array, gamma: float) -> Array:
        """r[t] + γ·r[t + 1] + … to the end of the episode, as float32."""

    @property
    @abc.abstractmethod
    def fingerprint(self) -> str:
        """A digest of the content."""
