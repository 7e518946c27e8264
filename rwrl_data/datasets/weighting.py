"""The option `reward_weights`, for every format.

A format gives its rewards as they are stored, [T] or [T, objectives]. All else happens here.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rwrl_data.core.episodes import CHANGED_REWARDS
from rwrl_data.core.objectives import OBJECTIVES, vector_reward_advice, with_weighted_reward
from rwrl_data.formats.converting import ConvertingReader
from rwrl_data.formats.reader import Contents, Placed, Reader
from rwrl_data.store.layout import REWARD, Layout, Leaf
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import DataError
from rwrl_data.support.fingerprint import fingerprint
from rwrl_data.support.nests import Path


def with_reward_weights(reader: Reader) -> Reader:
    if (weights := reader.request.options.reward_weights) is not None:
        return WeightedReader(reader, tuple(weights))
    [reward] = reader.layout.under(*REWARD)
    if reward.shape:
        raise DataError(
            f"{reader.request.name}: each reward has {reward.width:,} values. "
            f"{vector_reward_advice(reward.width)} On the command line it is --reward-weights. "
            "If the values are of parallel environments, read each one's arrays on their own."
        )
    return reader


class WeightedReader(ConvertingReader):
    """The episodes of `stored`, whose rewards are the weighted sums of their objectives."""

    def __init__(self, stored: Reader, weights: tuple[float, ...]) -> None:
        super().__init__(stored)
        self._weights = weights
        leaves = {leaf.path: leaf for leaf in stored.layout.leaves}
        self._marks = {} if leaves[REWARD].shape else {CHANGED_REWARDS: True}
        self.metadata = {**stored.metadata, **self._marks}
        # One blank step meets every refusal on opening, and shows the new leaves.
        blank = {
            path: np.zeros((1 + x.per_observation, *x.shape), x.dtype)
            for path, x in leaves.items()
            if path == REWARD or path[:2] == OBJECTIVES
        }
        for path, x in self._weighted(blank, self.request.name).items():
            leaves[path] = Leaf(path, x.shape[1:], x.dtype, per_observation=False)
        self.layout = Layout(leaves.values(), stored.layout.encoded)

    def converted(self, episodes: Iterator[Placed]) -> Iterator[Placed]:
        for number, place, (leaves, entry) in episodes:
            yield Placed(number, place, (self._weighted(leaves, place), entry))

    @functools.cached_property
    def contents(self) -> Contents:
        return self._stored.contents

    @property
    def numbers(self) -> Array:
        return self._stored.numbers

    def fingerprint(self) -> str:
        return fingerprint((self._stored.fingerprint(), self._weights), [])

    def expected_rows(self) -> int:
        return self._stored.expected_rows()

    def metadata_for_copy(self) -> Mapping[str, Any]:
        return {**self._stored.metadata_for_copy(), **self._marks}

    def _weighted(self, leaves: Mapping[Path, Array], place: str) -> dict[Path, Array]:
        steps, first = len(leaves[REWARD]), self.first_reward_row
        if first is not None and len(leaves.get(OBJECTIVES, ())) > steps:
            leaves = {**leaves, OBJECTIVES: leaves[OBJECTIVES][first : first + steps]}
        try:
            return with_weighted_reward(leaves, self._weights)
        except ValueError as error:  # It is no DataError, so nothing skips it as damage.
            raise ValueError(f"{place}: {error}") from None
