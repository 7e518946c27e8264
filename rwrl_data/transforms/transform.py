"""What a view applies to its batches."""

import abc
from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple

import numpy as np

from rwrl_data.core.deferred import DeferredPixels
from rwrl_data.core.samples import Pair
from rwrl_data.store.backend import Backend, Tensor
from rwrl_data.store.layout import Leaf
from rwrl_data.support import nests
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import counted
from rwrl_data.support.nests import Nest


class SampleSpec(NamedTuple):
    """Facts about a view's samples that a transform can't tell from a batch."""

    leaves: Sequence[Leaf]  # The observation's leaves, as stored.
    flat: bool
    history: int | None
    n_step: int
    gamma: float
    pad: bool | str = False
    goals: tuple[str, ...] = ()  # The extras that are observations.
    is_mapped: bool = False  # True after a user's function, which may have changed anything.
    sums: tuple[str, ...] = ()  # The extras that are summed over the n steps.

    def map_observations(self, function: Callable[[Nest, Any], Nest], batch: Any) -> Any:
        """Applies `function(observation, mask)` to the observations, next observations and goals.

        The mask is false where a window is padded with zeros, and None if nothing is.
        """
        if isinstance(batch, Pair):
            return Pair(*(self.map_observations(function, part) for part in batch))
        mask = batch.mask if self.pad is True else None
        names = (x for x in ("observation", "next_observation") if hasattr(batch, x))
        fields = {name: function(getattr(batch, name), mask) for name in names}
        if self.goals:
            goals = {name: function(batch.extras[name], None) for name in self.goals}
            fields["extras"] = {**batch.extras, **goals}
        return batch._replace(**fields)


# While a view runs a user's function, that view's spec. A normalizer called there can read it.
RUNNING_SPEC: ContextVar[SampleSpec | None] = ContextVar("RUNNING_SPEC", default=None)


class Transform(abc.ABC):
    """A function from a batch of new arrays to a batch, row by row."""

    name: str  # As users know it.
    draws = False
    runs_on_devices = True

    @abc.abstractmethod
    def apply(self, batch: Any, rng: Any, spec: SampleSpec | None, backend: Backend) -> Any:
        """`rng` is the backend's generator, if the transform `draws`."""

    @abc.abstractmethod
    def identity(self) -> dict[str, Any]:
        """What a saved state must agree with."""


class UsersFunction(Transform):
    """The function given to `map` or `random_map`, with a check of what it returns."""

    def __init__(self, function: Any, draws: bool) -> None:
        self._method = "random_map" if draws else "map"
        if not callable(function):
            raise TypeError(f"{self._method} takes a function of a batch, not {function!r}.")
        self._function, self.draws, self.runs_on_devices = function, draws, not draws
        named = getattr(function, "func", function)  # Within a functools.partial.
        self._own_name = getattr(named, "__name__", type(named).__name__)
        self.name = f"{self._method}({self._own_name})"

    def identity(self) -> dict[str, Any]:
        return {self._method: self._own_name}

    def apply(self, batch: Any, rng: Any, spec: SampleSpec | None, backend: Backend) -> Any:
        size = nests.num_rows(batch)
        context = copy_context()
        context.run(RUNNING_SPEC.set, spec)
        result = context.run(self._function, *((batch, rng) if self.draws else (batch,)))

        def checked(leaf: Any) -> Tensor:
            if not (backend.is_array(leaf) or isinstance(leaf, DeferredPixels)):
                found = "nothing" if leaf is None else f"a {type(leaf).__name__}"
                raise TypeError(
                    f"{self.name} returned {found} "
                    "where an array belongs. Return arrays of the batch's own kind, or dicts and "
                    "tuples of them, such as batch._replace(reward=2 * batch.reward)."
                )
            if tuple(leaf.shape[:1]) != (size,):
                raise ValueError(
                    f"{self.name} was given {counted(size, 'row')}, but returned an array of the "
                    f"shape {list(leaf.shape)}. Return a row for each row, however many come; to "
                    "leave samples out, write view.subset(mask)."
                )
            if type(leaf) is np.ndarray and not (leaf.flags.c_contiguous and leaf.flags.writeable):
                return leaf.copy()  # As every batch is.
            return leaf

        checked_result = nests.map_leaves(checked, result)
        if not nests.leaves_in(checked_result):
            checked(None)
        return checked_result


class Pairing(Transform):
    """See `rd.paired`. The view reads twice as many samples, and this makes pairs of the halves.

    Args:
        among: the keys from which second samples are drawn. None means all.
    """

    name, draws, runs_on_devices = "paired", True, False

    def __init__(self, among: Array | None) -> None:
        self.among = among

    def identity(self) -> dict[str, Any]:
        return {"paired": True}

    def apply(self, batch: Any, rng: Any, spec: SampleSpec | None, backend: Backend) -> Pair:
        half = nests.num_rows(batch) // 2
        return Pair(
            nests.map_leaves(lambda leaf: leaf[:half], batch),
            nests.map_leaves(lambda leaf: leaf[half:], batch),
        )
