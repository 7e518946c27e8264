"""What every view can do."""

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar, cast

import numpy as np

from rwrl_data.core.samples import Fetched
from rwrl_data.store.layout import Leaf
from rwrl_data.support import nests
from rwrl_data.support.arguments import whole_number
from rwrl_data.support.arrays import Array, checked_indices
from rwrl_data.views.keys import KeySpace, Rng, generator

Sample = TypeVar("Sample")


class _Indices(KeySpace):
    """The samples of a view whose keys are its indices."""

    def __init__(self, view: "View[Any]") -> None:
        self._view, self.is_fixed = view, view.is_fixed

    def __len__(self) -> int:
        return len(self._view)

    @property
    def version(self) -> int:
        return self._view.version


class _SpaceOfIndices:
    """A default for `View._space` that, unlike a property, an instance can set anew."""

    def __get__(self, view: "View[Any] | None", _: type) -> Any:
        return self if view is None else _Indices(view)


class View(abc.ABC, Generic[Sample]):
    """A function from an index to a sample. Indices run in time order.

    `len(view)` counts the samples. `view[i]` gives one; integers, a slice or a mask give a batch,
    in new arrays. Any view goes into `rd.batches`, `rd.mix` and PyTorch's `DataLoader`.

    Attributes:
        is_fixed: false if the samples may change between two reads, as those of a buffer do.

    Example:
        >>> episode = rd.Episode(np.arange(5.0), [0, 1, 0, 1], [1, 2, 4, 8], np.ones(4))
        >>> episodes = rd.Episodes.from_episodes([episode, episode])
        >>> view = rd.transitions(episodes)
        >>> len(view), view[[0, -1]].reward.tolist()
        (8, [1.0, 8.0])
    """

    is_fixed = True

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read(self, indices: Array) -> Sample:
        """The batch at some indices, which are not checked. `view[indices]` checks them first.

        Args:
            indices: a vector of int64 within [0, len(view)). It may be empty.

        Returns:
            New arrays with a row for each index, or dicts and tuples of them.

        Example:
            >>> episode = rd.Episode(np.arange(5.0), [0, 1, 0, 1], [1, 2, 4, 8], np.ones(4))
            >>> episodes = rd.Episodes.from_episodes([episode, episode])
            >>> rd.transitions(episodes).read(np.array([2])).reward.tolist()
            [4.0]
        """

    @abc.abstractmethod
    def identity(self) -> dict[str, Any]:
        """All that decides the samples, by which an iterator refuses another view's state.

        Returns:
            The options and a digest of the data, in JSON's types.

        Example:
            >>> episode = rd.Episode(np.arange(5.0), [0, 1, 0, 1], [1, 2, 4, 8], np.ones(4))
            >>> episodes = rd.Episodes.from_episodes([episode, episode])
            >>> rd.transitions(episodes, n_step=3).identity()["n_step"]
            3
        """

    def draw(self, indices: Array, rng: Rng) -> Sample:
        """`read`, with the randomness of a view that has any taken from `rng`.

        Args:
            indices: as for `read`.
            rng: a NumPy generator or a seed. None draws one.

        Returns:
            The batch.

        Example:
            >>> episode = rd.Episode(np.arange(5.0), [0, 1, 0, 1], [1, 2, 4, 8], np.ones(4))
            >>> episodes = rd.Episodes.from_episodes([episode, episode])
            >>> pairs = rd.paired(rd.transitions(episodes))
            >>> pairs.draw(np.arange(2), rng=0).first.reward.tolist()
            [1.0, 2.0]
        """
        return self.read(indices)

    def sample(self, batch_size: int, *, rng: Rng = None) -> Sample:
        """A batch drawn uniformly, with replacement.

        Args:
            batch_size: the number of samples.
            rng: a NumPy generator or a seed. None draws one.

        Returns:
            The batch, in new arrays.

        Raises:
            ValueError: the view is empty.

        Example:
            >>> episode = rd.Episode(np.arange(5.0), [0, 1, 0, 1], [1, 2, 4, 8], np.ones(4))
            >>> episodes = rd.Episodes.from_episodes([episode, episode])
            >>> rd.transitions(episodes).sample(32, rng=0).reward.shape
            (32,)
        """
        space, rng = self._space, generator(rng)
        with space.lock:
            keys = space.draw(whole_number("batch_size", batch_size), rng)
            if not len(keys):
                raise ValueError(f"There is nothing to draw from: {self!r} is empty.")
            return self._fetch(keys, rng)

    @property
    def version(self) -> int:
        """A number that differs whenever the samples do."""
        return len(self)

    def __getitem__(self, key: Any) -> Sample:
        with self._space.lock:
            indices = checked_indices(key, len(self), "samples")
            batch = self.read(indices.reshape(-1))
        if indices.ndim == 1:
            return batch
        return cast(
            Sample, nests.map_leaves(lambda x: x.reshape(indices.shape + x.shape[1:])[()], batch)
        )

    def __getitems__(self, indices: Any) -> Sequence[Sample]:
        """The samples at `indices`, read as one batch. PyTorch's `DataLoader` calls this."""
        if isinstance(indices, range):  # NumPy would convert it item by item.
            indices = np.arange(indices.start, indices.stop, indices.step)
        with self._space.lock:
            checked = checked_indices(indices, len(self), "samples").reshape(-1)
            return Fetched(self.read(checked), len(checked))

    def __iter__(self) -> Iterator[Sample]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self):,} samples)"

    # The seam between a sampler and a plan. By default a sample's key is its index.

    _space: KeySpace = cast(KeySpace, _SpaceOfIndices())

    def _fetch(self, keys: Array, rng: Rng) -> Sample:
        return self.draw(keys, rng)

    @property
    def _observed_leaves(self) -> Sequence[Leaf]:
        """The observation's leaves as they are stored, if the samples have them as such."""
        return ()


class KeyedView(View[Sample]):
    """A view that chooses keys apart from fetching their samples."""

    def __init__(self, space: KeySpace) -> None:
        self._space, self.is_fixed = space, space.is_fixed

    @abc.abstractmethod
    def _fetch(self, keys: Array, rng: Rng) -> Sample: ...

    @property
    def version(self) -> int:
        return self._space.version

    def __len__(self) -> int:
        return len(self._space)

    def read(self, indices: Array) -> Sample:
        return self.draw(indices, None)

    def draw(self, indices: Array, rng: Rng) -> Sample:
        space = self._space
        with space.lock:
            return self._fetch(space.at(np.ascontiguousarray(indices, np.int64)), rng)


class Transformed(KeyedView[Any]):
    """Another view's samples, after `transform(batch, rng)`. `step` names that for saved states."""

    def __init__(
        self,
        inner: View[Any],
        transform: Callable[[Any, np.random.Generator], Any],
        step: dict[str, Any],
    ) -> None:
        super().__init__(inner._space)
        self.inner, self.transform, self._step = inner, transform, step

    def identity(self) -> dict[str, Any]:
        inner = self.inner.identity()
        return {**inner, "augmentations": [*inner.get("augmentations", []), self._step]}

    def _fetch(self, keys: Array, rng: Rng) -> Any:
        rng = generator(rng)
        return self.transform(self.inner._fetch(keys, rng), rng)

    @property
    def _observed_leaves(self) -> Sequence[Leaf]:
        return self.inner._observed_leaves


def checked_view(view: object) -> View[Any]:
    if not isinstance(view, View):
        raise TypeError(
            f"Expected a view, not a {type(view).__name__}. "
            "Make one with rd.transitions(episodes) or rd.windows(episodes, length)."
        )
    return view
