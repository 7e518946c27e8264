"""The transitions at which a run of some length can start."""

import numpy as np

from rwrl_data.core.arrays import Array, offsets
from rwrl_data.core.source import Source

_REJECTION_ROUNDS = 8


class Starts:
    """Every `stride`-th transition of an episode that has at least `needed` from there on."""

    def __init__(self, source: Source, needed: int, stride: int) -> None:
        self._source, self._needed, self._stride = source, needed, stride
        self._counted: tuple[int, Array, Array] | None = None

    def __len__(self) -> int:
        return int(self._offsets()[0][-1])

    def transitions(self, indices: Array) -> Array:
        """The transitions of the starts with these numbers."""
        own, of_transitions = self._offsets()
        episodes = np.searchsorted(own, indices, side="right") - 1
        found: Array = of_transitions[episodes] + (indices - own[episodes]) * self._stride
        return found

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """The transitions of uniformly drawn starts; none if there are no starts."""
        source, found = self._source, np.empty(0, np.int64)
        # Counting anew after each added step would scan the episodes. Rejection doesn't.
        for _ in range(0 if source.is_fixed or not source.num_transitions else _REJECTION_ROUNDS):
            tried = rng.integers(source.num_transitions, size=2 * count * min(self._stride, 32))
            places = source.places_of(tried)
            fits = places.transitions_left >= self._needed
            found = np.append(found, tried[fits & (places.transitions_before % self._stride == 0)])
            if len(found) >= count:
                return found[:count]
        return self.transitions(rng.integers(len(self), size=count)) if len(self) else found

    def _offsets(self) -> tuple[Array, Array]:
        counted = self._counted
        if counted is None or counted[0] != self._source.version:
            counts = self._source.transition_counts
            starts = -(-np.maximum(counts - self._needed + 1, 0) // self._stride)
            counted = self._counted = self._source.version, offsets(starts), offsets(counts)
        return counted[1:]
