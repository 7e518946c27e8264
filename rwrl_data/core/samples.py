"""What learners receive."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rwrl_data.support import nests
from rwrl_data.support.nests import Nest


class Transition(NamedTuple):
    """A step, or n steps joined, with the fields of Acme's `Transition`.

    In a batch, reward and discount are float32 [B]. `extras` is a dict, or () if none is wanted.
    """

    observation: Nest
    action: Nest
    reward: Any
    discount: Any
    next_observation: Nest
    extras: Nest = ()


class Window(NamedTuple):
    """Consecutive transitions of one episode, each field [B, length, ...].

    `mask` is true where there is data. Padding is zero.
    """

    observation: Nest
    action: Nest
    reward: Any
    discount: Any
    next_observation: Nest
    mask: Any
    extras: Nest = ()


class Pair(NamedTuple):
    """Two independent samples in each row, as `rd.paired` gives them.

    Attributes:
        first: the samples that were asked for.
        second: as many, drawn uniformly.

    Example:
        >>> isinstance(rd.paired(rd.transitions(episodes)).sample(4), rd.Pair)
        True
    """

    first: Any
    second: Any


class Step(NamedTuple):
    """Rows of an episode, with the fields of Acme's `Step`, each [B, length, ...]."""

    observation: Nest
    action: Nest
    reward: Any
    discount: Any
    start_of_episode: Any
    extras: Nest = ()


class Fetched(Sequence[Any]):
    """A batch that can pass for a list of its samples.

    PyTorch's default `collate_fn` wants single samples; `to_torch` takes `batch` as it is.
    """

    def __init__(self, batch: Any, size: int) -> None:
        self.batch, self._size = batch, size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, key: Any) -> Any:
        return self._samples[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._samples)

    @functools.cached_property
    def _samples(self) -> list[Any]:
        return [nests.map_leaves(operator.itemgetter(i), self.batch) for i in range(self._size)]
