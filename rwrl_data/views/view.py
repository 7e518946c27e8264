"""What every view can do."""

import abc
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar, cast

import numpy as np

from rwrl_data.core.samples import Fetched
from rwrl_data.support import nests
from rwrl_data.support.arguments import batch_shape
from rwrl_data.support.arrays import TEXT, Array, checked_indices
from rwrl_data.support.errors import counted
from rwrl_data.transforms.images import ImageTransform
from rwrl_data.transforms.normalizer import Normalization, Normalizer
from rwrl_data.transforms.transform import SampleSpec, Transform, UsersFunction
from rwrl_data.views.keys import KeySpace, Rng, generator
from rwrl_data.views.record import ViewReader, ViewRecord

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
    """The default of `View._space`. Unlike a property, it lets an instance set its own."""

    def __get__(self, view: "View[Any] | None", _: type) -> Any:
        return self if view is None else _Indices(view)


class View(abc.ABC, Generic[Sample]):
    """A function from an index to a sample. Indices run in time order.

    `len(view)` counts the samples. `view[i]` gives one; integers, a slice or a mask give a batch,
    in new arrays. Any view goes into `rd.batches`, `rd.mix` and PyTorch's `DataLoader`.

    For a view of your own, subclass this and write `__len__` and `read`. If it is random, put that
    in `draw`, and have `read` call it. With `identity`, a state of other data is refused.

    Attributes:
        is_fixed: false if the samples may change between two reads, as those of a buffer do.

    Example:
        >>> view = rd.transitions(rd.Episodes.example())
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
            >>> rd.transitions(rd.Episodes.example()).read(np.array([2])).reward.tolist()
            [4.0]
        """

    def identity(self) -> dict[str, Any]:
        """All that decides the samples, by which an iterator refuses another view's state.

        Returns:
            The options and a digest of the data, in JSON's types.

        Example:
            >>> rd.transitions(rd.Episodes.example(), n_step=3).identity()["n_step"]
            3
        """
        return {"view": type(self).__qualname__, "samples": len(self)}

    def draw(self, indices: Array, rng: Rng) -> Sample:
        """`read`, with the randomness of a view that has any taken from `rng`.

        Args:
            indices: as for `read`.
            rng: a NumPy generator or a seed. None draws one. Loaders and `sample` pass a generator.

        Returns:
            The batch.

        Example:
            >>> pairs = rd.paired(rd.transitions(rd.Episodes.example()))
            >>> pairs.draw(np.arange(2), rng=0).first.reward.tolist()
            [1.0, 2.0]
        """
        return self.read(indices)

    def sample(self, batch_size: int | tuple[int, int], *, rng: Rng = None) -> Sample:
        """A batch drawn uniformly, with replacement.

        Args:
            batch_size: the number of samples; or (a, b) for a batches of b, as [a, b, ...].
            rng: a NumPy generator or a seed. None draws one.

        Returns:
            The batch, in new arrays.

        Raises:
            ValueError: the view is empty.

        Example:
            >>> rd.transitions(rd.Episodes.example()).sample(32, rng=0).reward.shape
            (32,)
        """
        if type(batch_size) is not int or batch_size < 1:
            shape = batch_shape(batch_size)
            rows = View.sample(self, math.prod(shape), rng=rng)
            return rows if len(shape) == 1 else cast(Sample, nests.reshaped(rows, shape))
        space, rng = self._space, generator(rng)
        with space.lock:
            keys = space.draw(batch_size, rng)
            if not len(keys):
                raise _nothing_to_draw(self)
            batch = self._fetch(keys, rng)
        return self._after_lock(batch, rng)

    def map(self, function: Callable[[Any], Any]) -> "View[Any]":
        """The view with a function applied to each batch.

        Args:
            function: from a batch to arrays, or to dicts and tuples of them. It must treat each row
                by itself, since it gets any number at once. It may write to the batch.

        Returns:
            A `View` of the same length.

        Raises:
            TypeError, ValueError: on reading, if the result isn't arrays with as many rows.

        Example:
            >>> episodes = rd.Episodes.example()
            >>> view = rd.transitions(episodes).map(lambda b: b._replace(reward=b.reward - 1))
            >>> view[:2].reward.tolist()
            [0.0, 1.0]
        """
        if isinstance(function, Normalizer):
            return transformed(self, Normalization(function))
        return transformed(self, UsersFunction(function, draws=False))

    def random_map(self, function: Callable[[Any, np.random.Generator], Any]) -> "View[Any]":
        """`map` for a function that draws. In a loader, the seed and the position fix its draws.

        Args:
            function: of a batch and a NumPy generator, from which it takes all its randomness.

        Returns:
            A `View` of the same length.

        Raises:
            TypeError, ValueError: on reading, if the result isn't arrays with as many rows.

        Example:
            >>> noisy = lambda batch, rng: batch.observation + rng.normal(size=len(batch.reward))
            >>> rd.transitions(rd.Episodes.example()).random_map(noisy).sample(3, rng=0).shape
            (3,)
        """
        return transformed(self, UsersFunction(function, draws=True))

    def subset(self, indices: Any) -> "View[Sample]":
        """Some of the samples, without a copy. On a buffer, those that are evicted drop out.

        Args:
            indices: integers, in any order and with repeats; a slice; or a mask.

        Returns:
            A `View`.

        Raises:
            IndexError: an index is outside the view, or the mask has another length.

        Example:
            >>> view = rd.transitions(rd.Episodes.example())
            >>> view.subset(view[:].reward > 2)[:].reward.tolist()
            [4.0, 8.0, 4.0, 8.0]
        """
        space = self._space
        if isinstance(space, _Indices) and not space.is_fixed:
            raise TypeError(f"The indices of {self!r} shift as it changes, so it has no subset.")
        with space.lock:
            picked = checked_indices(indices, len(self), "samples").reshape(-1)
            return RecordView(record_of(self).with_subset(space.at(picked.copy())))

    @property
    def spec(self) -> Any:
        """One sample, with a `dm_env.specs.Array` for each leaf."""
        from dm_env import specs

        def spec_of(rows: Array) -> Any:
            shape = rows.shape[1:]
            return (
                specs.StringArray(shape) if rows.dtype == TEXT else specs.Array(shape, rows.dtype)
            )

        return nests.map_leaves(spec_of, example_batch(self))

    @property
    def version(self) -> int:
        """A number that differs whenever the samples do. A full buffer's length doesn't."""
        held = () if self.is_fixed else getattr(self, "__dict__", {}).values()
        return len(self) + sum(view.version for view in held if isinstance(view, View))

    def __getitem__(self, key: Any) -> Sample:
        batch, indices = self._checked_read(key)
        if indices.ndim == 1:
            return batch
        return cast(
            Sample, nests.map_leaves(lambda x: x.reshape(indices.shape + x.shape[1:])[()], batch)
        )

    def __getitems__(self, indices: Any) -> Sequence[Sample]:
        """The samples at `indices`, read as one batch. PyTorch's `DataLoader` calls this."""
        if isinstance(indices, range):  # NumPy would convert it item by item.
            indices = np.arange(indices.start, indices.stop, indices.step)
        batch, checked = self._checked_read(indices)
        return Fetched(batch, checked.size)

    def __iter__(self) -> Iterator[Sample]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self):,} samples)"

    # A sampler picks keys from `_space` and calls `_fetch`, both under the space's lock, and then
    # calls `_after_lock`. By default a sample's key is its index.

    _space: KeySpace = cast(KeySpace, _SpaceOfIndices())
    _sample_spec: SampleSpec | None = None
    _decodes = False

    def _fetch(self, keys: Array, rng: np.random.Generator) -> Any:
        return checked_draw(self, keys, rng)

    def _after_lock(self, batch: Any, rng: np.random.Generator) -> Sample:
        return batch

    def _all_samples(self, batch_size: int, needs_images: bool) -> Iterator[Sample]:
        """Batches to measure, in order. Without `needs_images`, any images may be left undone."""
        view = self if needs_images else _without_image_work(self)
        rng, size = generator(0), len(view)
        for start in range(0, size, batch_size):
            yield checked_draw(view, np.arange(start, min(start + batch_size, size)), rng)

    def _checked_read(self, key: Any) -> tuple[Sample, Array]:
        """The batch that a user's indices, slice or mask pick, and those as indices."""
        with self._space.lock:
            indices = checked_indices(key, len(self), "samples")
            return self.read(indices.reshape(-1)), indices


class KeyedView(View[Sample]):
    """A view whose keys are not its indices. It defines `_fetch`, and `read` follows from that."""

    def __init__(self, space: KeySpace) -> None:
        self._space, self.is_fixed = space, space.is_fixed

    @property
    def version(self) -> int:
        return self._space.version

    def __len__(self) -> int:
        return len(self._space)

    def read(self, indices: Array) -> Sample:
        return self.draw(indices, None)

    def draw(self, indices: Array, rng: Rng) -> Sample:
        space, rng = self._space, generator(rng)
        with space.lock:
            batch = self._fetch(space.at(np.ascontiguousarray(indices, np.int64)), rng)
        return self._after_lock(batch, rng)

    def _checked_read(self, key: Any) -> tuple[Sample, Array]:
        if self.is_fixed:  # There is no lock to release before the transforms.
            return super()._checked_read(key)
        space, rng = self._space, generator(None)
        with space.lock:
            indices = checked_indices(key, len(space), "samples")
            batch = self._fetch(space.at(np.ascontiguousarray(indices).reshape(-1)), rng)
        return self._after_lock(batch, rng), indices


class RecordView(KeyedView[Any]):
    """The view that a `ViewRecord` defines: transitions, windows, and any view made from a view."""

    def __init__(self, record: ViewRecord, _defers: bool = False) -> None:
        self._record, self._reader = record, ViewReader(record, defers=_defers)
        super().__init__(self._reader.space)
        self._sample_spec, self._decodes = self._reader.spec, self._reader.decodes
        # Bound directly: forwarding methods would slow a small batch by 1%.
        self._fetch = self._reader.gather  # type: ignore[method-assign]
        self._after_lock = self._reader.transform  # type: ignore[method-assign]

    @property
    def source(self) -> Any:
        """What the samples come from."""
        return self._record.source

    def identity(self) -> dict[str, Any]:
        return self._reader.identity()

    def __reduce__(self) -> tuple[Any, ...]:
        return RecordView, (self._record,)

    def __repr__(self) -> str:
        _, span, _, *parts = self._record
        return f"View({len(self):,} {span.noun if span and not any(parts) else 'samples'})"


def _without_image_work(view: View[Any]) -> View[Any]:
    """The view with the same numbers, which decodes only the frames that a user's function uses."""
    if not isinstance(view, RecordView) or not view._decodes:
        return view
    transforms = view._record.transforms
    maps = [at for at, x in enumerate(transforms) if isinstance(x, UsersFunction)]
    seen = max(maps, default=-1) + 1  # What comes before a user's function may matter to it.
    kept = (
        *transforms[:seen],
        *(x for x in transforms[seen:] if not isinstance(x, ImageTransform)),
    )
    lazy = RecordView(view._record._replace(transforms=kept), _defers=True)
    try:
        example_batch(lazy)
    except Exception:  # A function takes only real arrays, or has a fault that `view` shows too.
        return view
    return lazy


def record_of(view: object) -> ViewRecord:
    return view._record if isinstance(view, RecordView) else ViewRecord(checked_view(view))


def transformed(view: View[Any], transform: Transform) -> View[Any]:
    return RecordView(record_of(view).with_transform(transform))


def checked_draw(view: View[Sample], indices: Array, rng: Rng) -> Sample:
    """`draw` for a view that may be a user's: it gets a generator, and must give every row."""
    batch = view.draw(indices, generator(rng))
    if (rows := nests.num_rows(batch)) != len(indices):
        raise ValueError(
            f"{type(view).__name__} gave {counted(rows, 'row')} where {len(indices):,} were asked "
            "for. Return a row for each index."
        )
    return batch


def example_batch(view: View[Sample]) -> Sample:
    """One row, if there is any: a user's function may not expect a batch of none."""
    space, rng = view._space, generator(0)
    with space.lock:
        batch = view._fetch(space.at(np.arange(min(len(space), 1), dtype=np.int64)), rng)
    return view._after_lock(batch, rng)


def _nothing_to_draw(view: View[Any]) -> ValueError:
    record, advice = record_of(view), ""
    if record.span and record.span.length > 1 and record.source.num_transitions:
        run = "lane" if getattr(record.span, "across_episodes", False) else "episode"
        advice = "" if view.is_fixed else f" No {run} is that long yet. Wait until len(view) > 0."
    return ValueError(f"There is nothing to draw from: {view!r} is empty.{advice}")


def changed_although_fixed(view: View[Any]) -> RuntimeError:
    return RuntimeError(
        f"The samples of {view!r} have changed, though its is_fixed is True. If a view of your own "
        "reads from a buffer, write is_fixed = False in its class."
    )


def checked_view(view: object) -> View[Any]:
    if not isinstance(view, View):
        raise TypeError(
            f"Expected a view, not a {type(view).__name__}. "
            "Make one with rd.transitions(episodes) or rd.windows(episodes, length)."
        )
    return view
