"""What every iterator of batches can do."""

import abc
import contextlib
import functools
import importlib
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from rwrl_data.loading.order import Order
from rwrl_data.support import nests
from rwrl_data.support.arguments import optional_whole_number
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import warn
from rwrl_data.support.threads import Job, Lock, decoding_on, usable_cores
from rwrl_data.transforms.frameworks import import_framework
from rwrl_data.views.view import Sample, View, checked_draw, example_batch

if TYPE_CHECKING:
    import tensorflow as tf

_LEAST_SPARE, _SPARE_A_THREAD = 8, 3

_Self = TypeVar("_Self")
_Positioned = TypeVar("_Positioned", bound="PositionedLoader[Any]")


class Loader(Iterator[Sample]):
    """An iterator of NumPy batches, as `rd.batches`, `rd.stream` and `rd.mix` give one.

    Batches are C-contiguous and writable, and a later one never overwrites them. Its threads end
    when it does, when it is dropped, and at the end of a `with` block.

    Example:
        >>> with rd.batches(rd.transitions(rd.Episodes.example()), 4) as loader:
        ...     next(loader).reward.shape
        (4,)
    """

    @abc.abstractmethod
    def get_state(self) -> dict[str, Any]:
        """The position, to save with a checkpoint.

        Returns:
            A small dict of JSON's types: counters, the options and a digest of the data. For
            `Episodes` in memory, the first call reads them all for that digest. Of a buffer, it
            reads some evenly spaced steps.

        Example:
            >>> loader = rd.batches(rd.transitions(rd.Episodes.example()), 4)
            >>> batch = next(loader)
            >>> loader.get_state()["batches"]
            1
        """

    @abc.abstractmethod
    def set_state(self, state: Mapping[str, Any]) -> None:
        """Goes on from a saved position, with the very batches that followed it.

        Args:
            state: from `get_state`. A loader made with `seed=None` takes the seed from it.

        Raises:
            ValueError: the state is of other data or other options. Nothing has then changed.

        Example:
            >>> loader = rd.batches(rd.transitions(rd.Episodes.example()), 4)
            >>> state, first = loader.get_state(), next(loader)
            >>> loader.set_state(state)
            >>> next(loader).reward.tolist() == first.reward.tolist()
            True
        """

    @abc.abstractmethod
    def close(self) -> None:
        """Ends the threads and frees what was read ahead. Iterating again goes on where it was.

        Example:
            >>> loader = rd.batches(rd.transitions(rd.Episodes.example()), 5, epochs=1)
            >>> batch = next(loader)
            >>> loader.close()
            >>> len(next(loader).reward)
            3
        """

    def to_tf(self) -> "tf.data.Dataset":
        """These batches as a `tf.data.Dataset`, for Keras and Acme. Frames are not copied.

        The loader moves on as tf.data takes batches, so its state is that of the last one taken.
        Each pass over an endless loader goes on from there. One with `epochs` gives the same
        batches in each pass, from where it stands now or where `set_state` puts it later.

        Returns:
            A dataset of batches with the same structure. Text becomes `tf.string`. It calls Python,
            so it can't be serialized, and a fault of the data arrives as TensorFlow's own error.

        Example:
            >>> chunks = rd.batches(rd.chunks(rd.Episodes.example(), 3), 4).to_tf()
            >>> next(iter(chunks)).action.shape.as_list()
            [4, 3]
        """
        from rwrl_data.loading.to_tf import as_tf_dataset

        return as_tf_dataset(self._passes(), self._example_batch(), self._batch_axes())

    def to_torch(self, device: Any = None) -> "Loader[Any]":
        """These batches as tensors. A thread sends them to the device ahead of use.

        Args:
            device: where the tensors go. By default the CPU. Text stays a NumPy array.

        Returns:
            A `Loader` that shares this one's position, which is that of the last batch handed out.
            It is also an `IterableDataset`, with `state_dict` and `load_state_dict`. The workers of
            a `DataLoader(loader, batch_size=None)` divide its share among them.

        Example:
            >>> next(rd.batches(rd.chunks(rd.Episodes.example(), 3), 4).to_torch()).action.shape
            torch.Size([4, 3])
        """
        import_framework("torch", "Loader.to_torch")
        # By name, since that module builds on this one.
        return importlib.import_module(f"{__package__}.to_torch").TorchLoader(self, device)

    def to_jax(self, device: Any = None) -> "Loader[Any]":
        """These batches as JAX arrays. A thread sends them to the device ahead of use.

        Args:
            device: a device or a sharding. By default JAX's own. Text stays a NumPy array.

        Returns:
            A `Loader` that shares this one's position, which is that of the last batch handed out.

        Example:
            >>> next(rd.batches(rd.chunks(rd.Episodes.example(), 3), 4).to_jax()).action.shape
            (4, 3)
        """
        import_framework("jax", "Loader.to_jax")
        return importlib.import_module(f"{__package__}.converted").JaxLoader(self, device)

    # A batch has frames to decode; a batch may show steps that were added just before it.
    _decodes = _is_live = False

    def _passes(self) -> Callable[[], Iterator[Sample]]:
        """A function that starts a pass."""
        return lambda: self

    def _example_batch(self) -> Sample:
        """Any batch. It leaves the position as it is."""
        state, batch = self.get_state(), next(self)
        self.set_state(state)
        return batch

    def _batch_axes(self) -> tuple[int | None, ...]:
        """What a batch has in place of the example's first axis. None where a length varies."""
        return (None,)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class PositionedLoader(Loader[Sample]):
    """A loader whose next batch is a function of its position, which is one immutable value.

    Everything else in it is a cache. So a batch is either handed out and counted, or neither,
    wherever an error or Ctrl-C lands.
    """

    _position: Any
    _order: Order
    _restores = 0  # How often `set_state` has moved it.
    _turn: Lock = contextlib.nullcontext()  # Guards the position, where threads may share a loader.

    @abc.abstractmethod
    def _take(self, position: Any) -> tuple[Any, Any]:
        """Returns the input of `_finish` and the next position, or raises StopIteration."""

    @abc.abstractmethod
    def _arguments(self, part: int, parts: int) -> tuple[Any, ...]:
        """The constructor's arguments, for one of `parts` loaders that divide this one's share."""

    def _part(self: _Positioned, part: int = 0, parts: int = 1) -> _Positioned:
        """A new loader at the beginning, with threads of its own."""
        return type(self)(*self._arguments(part, parts))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments(0, 1), self._position

    def __setstate__(self, position: Any) -> None:
        self._position = position

    def _finish(self, taken: Any) -> Sample:
        """Makes the batch. It runs after `_turn` is released, so it may wait for a buffer."""
        if self._order.minibatch_size:
            taken = nests.reshaped(taken, self._order.shape_of(nests.num_rows(taken)))
        return taken

    def _batch_axes(self) -> tuple[int | None, ...]:
        order = self._order
        shape = order.shape_of(order.batch_size)
        return shape if order.epochs is None or order.drop_remainder else (None,) * len(shape)

    def _passes(self) -> Callable[[], Iterator[Sample]]:
        turn = threading.Lock()  # tf.data may run several passes at once.
        is_finite, first = self._order.epochs is not None, self._position
        left_at, has_ended = (first, self._restores), False

        def one_pass() -> Iterator[Sample]:
            nonlocal first, left_at, has_ended
            with turn:
                if (self._position, self._restores) != left_at:  # Its owner has moved it since.
                    first = self._position
                elif has_ended and self._order.shuffle:
                    warn(
                        "Each pass over this loader repeats one order. To train, leave out epochs= "
                        "and give Keras steps_per_epoch=. To validate, pass shuffle=False."
                    )
                position = first
            while True:
                with turn:
                    if is_finite:
                        self._position = position
                    batch, position = next(self, None), self._position
                    left_at = position, self._restores
                if batch is None:
                    has_ended = True
                    return
                yield batch

        return one_pass

    def __next__(self) -> Sample:
        start = end = None
        try:
            with self._turn:
                start = self._position
                taken, end = self._take(start)
                self._position = end
            return self._finish(taken)
        except BaseException:
            with self._turn:
                # If they differ, the position never moved, or another thread has gone on since.
                if self._position == end:
                    self._position = start
            raise


def check_state(state: object, expected: Mapping[str, Any], counters: tuple[str, ...]) -> list[int]:
    """Refuses a state of other data or options, and returns its counters."""
    if not isinstance(state, Mapping) or not {"algorithm", *counters} <= state.keys():
        raise ValueError("This is not what get_state() of such an iterator returned.")
    unexpected = dict.fromkeys(name for name in state if name not in (*expected, *counters))
    for name, value in {**expected, **unexpected}.items():
        if state.get(name) == value:
            continue
        if name == "data":
            raise ValueError("The state was saved on other data, so it can't be resumed exactly.")
        raise ValueError(
            f"The state was saved with {name}={state.get(name)!r}, but this iterator has "
            f"{name}={value!r}, so it can't be resumed exactly."
        )
    for name in counters:
        if type(state[name]) is not int or state[name] < 0:
            raise ValueError(f"The state is damaged: its {name} is {state[name]!r}.")
    return [state[name] for name in counters]


def sample_bytes(view: View[Any]) -> int:
    """The size of a sample, and at least 64 for the cost of its index."""
    leaves = nests.leaves_in(example_batch(view))
    return max(sum(x.itemsize * math.prod(x.shape[1:]) for x in leaves), 64)


class Threads(NamedTuple):
    """How a loader spends its threads.

    Attributes:
        ahead: threads that each read whole batches, before they are asked for.
        decoding: on how many threads each of those decodes its batch. 0 leaves it to the cores.
        spare: how many more batches may be under way, if their frames come over a network.
    """

    ahead: int
    decoding: int
    spare: int = 0

    @classmethod
    def of(cls, threads: int | None, decodes: bool, most_ahead: int) -> "Threads":
        """Without `threads`, only a view that `decodes` is read ahead."""
        if optional_whole_number("threads", threads, minimum=0) is None and not decodes:
            return cls(0, 0)
        total = usable_cores() if threads is None else int(threads)
        ahead = min(total, most_ahead)
        spare = min(max(_SPARE_A_THREAD * ahead, _LEAST_SPARE), most_ahead - ahead)
        return cls(ahead, max(total // max(ahead, 1), 1), spare if decodes else 0)

    def job(self, function: Callable[..., Sample], *arguments: Any) -> Job[Sample]:
        return functools.partial(
            decoding_on, self.decoding, functools.partial(function, *arguments)
        )


def read_batches(
    view: View[Sample], indices: Array, batch_size: int, entropy: np.random.SeedSequence
) -> Iterator[Sample]:
    """The samples at `indices` as batches, the last one short.

    The full batches are read as one *chunk*, to spread Python's cost, and then cut apart.
    """
    full, short = divmod(len(indices), batch_size)
    found: Iterable[Sample] = []
    if full:
        found = nests.split_rows(checked_draw(view, indices[: full * batch_size], entropy), full)
    if short:
        return itertools.chain(found, [checked_draw(view, indices[-short:], entropy.spawn(1)[0])])
    return iter(found)
