"""What learners receive."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rwrl_data.support import nests
from rwrl_data.support.nests import Nest


class Transition(NamedTuple):
    """A step, or n steps as one, with the fields of Acme's `Transition`.

    Attributes:
        observation, action, next_observation: nests, with a first axis B in a batch.
        reward: float32, [B] in a batch.
        discount: like `reward`; 0 after a termination. The learner multiplies it by γ.
        extras: a dict, or () if none was asked for.

    Example:
        >>> rd.Transition(0.0, 1, reward=2.0, discount=1.0, next_observation=0.5).reward
        2.0
    """

    observation: Nest
    action: Nest
    reward: Any
    discount: Any
    next_observation: Nest
    extras: Nest = ()


class Window(NamedTuple):
    """Consecutive transitions of one episode, as `rd.windows` gives them.

    Attributes:
        observation, action, reward, discount, next_observation, extras: as in a `Transition`, but
            [B, length, ...].
        mask: true for real steps, and false for padding.

    Example:
        >>> rd.windows(rd.Episodes.example(), 3).sample(2).mask.shape
        (2, 3)
    """

    observation: Nest
    action: Nest
    reward: Any
    discount: Any
    next_observation: Nest
    mask: Any
    extras: Nest = ()


class Chunk(NamedTuple):
    """An observation and a run of actions around it, as `rd.chunks` gives them.

    Attributes:
        observation, extras: those of one step, as in a `Transition`.
        action: a nest of [B, horizon, ...].
        mask: [B, horizon]. It is false outside the episode, where the nearest action repeats.

    Example:
        >>> rd.chunks(rd.Episodes.example(), 3).sample(2).action.shape
        (2, 3)
    """

    observation: Nest
    action: Nest
    mask: Any
    extras: Nest = ()


class Pair(NamedTuple):
    """Two independent samples in each row, as `rd.paired` gives them.

    Attributes:
        first: the samples that were asked for.
        second: as many, drawn uniformly.

    Example:
        >>> isinstance(rd.paired(rd.transitions(rd.Episodes.example())).sample(4), rd.Pair)
        True
    """

    first: Any
    second: Any


class Step(NamedTuple):
    """Consecutive rows, with the fields of Acme's `Step`, as `rd.sequences` gives them.

    Attributes:
        observation, action, reward, discount, extras: each [B, length, ...].
        start_of_episode: true in an episode's first row.

    Example:
        >>> rd.sequences(rd.Episodes.example(), 5)[0].start_of_episode.tolist()
        [True, False, False, False, False]
    """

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
