"""Single SARSA samples in the shapes of the RL Unplugged loader, which `batch` need not make."""

import contextlib
import functools
import inspect
import numbers
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from rwrl_data.core.samples import Transition
from rwrl_data.files.locations import Location
from rwrl_data.loading.order import Order
from rwrl_data.pipelines.reverb_import import as_replay_sample
from rwrl_data.pipelines.tfdata.budget import Budget
from rwrl_data.pipelines.tfdata.chunks import chunks
from rwrl_data.pipelines.tfdata.graph import Wrapped, cut_evenly, rebatch, traced, unbatch
from rwrl_data.pipelines.tfdata.source import open_source
from rwrl_data.pipelines.tfdata.vectorising import vectorise
from rwrl_data.support.nests import Nest
from rwrl_data.views.options import SampleOptions
from rwrl_data.views.plans import TransitionSpan

_ASSUMED_BATCH_SIZE = 512  # Only for the size of the blocks.


def sarsa_dataset(
    folder: Location, budget: Budget, seed: int | None, **options: Any
) -> tf.data.Dataset:
    """Endless and shuffled. `options` are those of `open_dataset`."""
    order, source = Order(_ASSUMED_BATCH_SIZE, seed), open_source(folder, budget, **options)
    sarsa = SampleOptions(extras="next_action")
    samples = chunks(source, sarsa, TransitionSpan(), order, budget, as_replay_sample(_as_sarsa))
    return SingleSamples(samples.dataset, max(samples.size, 2), budget)


def _as_sarsa(transition: Transition) -> tuple[Nest, ...]:
    sarsa = (*transition[:5], transition.extras["next_action"])
    return tuple(tf.nest.map_structure(lambda x: x[:, None] if x.shape.rank == 1 else x, sarsa))


class SingleSamples(Wrapped):
    """An endless dataset of single samples, whose methods work on whole chunks where they can.

    Each gives what TensorFlow's own would. A function is vectorised for chunks of one fixed size,
    so a filter only marks rows, and they are taken out last.

    Args:
        chunked: the samples in chunks of any size.
        size: that fixed size.
        marked: behind a filter, pairs of a chunk of `size` and the mask of its rows to keep.
    """

    def __init__(
        self, chunked: tf.data.Dataset, size: int, budget: Budget, marked: Any = None
    ) -> None:
        self._chunked, self._size, self._budget, self._marked = chunked, size, budget, marked
        super().__init__(unbatch(chunked.prefetch(2)))

    def map(self, map_func: Any, *more: Any, **named: Any) -> Any:
        inspect.signature(super().map).bind(map_func, *more, **named)  # Refuses a misspelt option.
        with contextlib.suppress(Exception):  # TensorFlow's way then works, or raises its error.
            if function := self._vectorise(map_func):
                if self._marked is None:
                    mapped = self._map_chunks(lambda chunk, _: function(chunk))
                    return SingleSamples(mapped, self._size, self._budget)
                return self._filtered(lambda chunk, keep: (function(chunk), keep))
        return super().map(map_func, *more, **named)

    def filter(self, predicate: Any, *more: Any, **named: Any) -> Any:
        function: Any = None

        def mark(chunk: Any, keep: Any) -> tuple[Any, Any]:
            passes = function(chunk)
            passes.shape.assert_is_compatible_with([self._size])
            return chunk, tf.logical_and(passes, keep)

        with contextlib.suppress(Exception):
            if function := self._vectorise(predicate):
                return self._filtered(mark)
        return super().filter(predicate, *more, **named)

    def batch(self, batch_size: Any, drop_remainder: Any = False, *more: Any, **named: Any) -> Any:
        is_plain = isinstance(batch_size, numbers.Integral) and type(drop_remainder) is bool
        if is_plain and batch_size > 0:
            return rebatch(self._chunked, int(batch_size), drop_remainder, self._budget)
        return super().batch(batch_size, drop_remainder, *more, **named)

    def prefetch(self, *_: Any, **__: Any) -> Any:
        return self  # The chunks are made ahead already.

    def repeat(self, count: Any = None, *more: Any, **named: Any) -> Any:
        return self if count is None else super().repeat(count, *more, **named)

    @functools.cached_property
    def _even(self) -> tf.data.Dataset:
        """The samples in chunks of the fixed size; behind a filter, each with its mask."""
        if self._marked is not None:
            return self._marked
        is_even = tf.nest.flatten(self._chunked.element_spec)[0].shape[0] == self._size
        return self._chunked if is_even else cut_evenly(self._chunked, self._size).prefetch(1)

    def _vectorise(self, function: Any) -> Any:
        spec = self._even.element_spec
        chunk_spec = spec if self._marked is None else spec[0]
        return vectorise(function, chunk_spec, self._budget.bytes // 20)

    def _map_chunks(self, step: Callable[[Any, Any], Any]) -> tf.data.Dataset:
        """`step(chunk, keep)` for each chunk of the fixed size."""
        if self._marked is not None:
            return self._marked.map(traced(step))
        is_unpacked = type(self._even.element_spec) is tuple
        return self._even.map(traced(lambda *x: step(x if is_unpacked else x[0], True)))

    def _filtered(self, step: Callable[[Any, Any], tuple[Any, Any]]) -> "SingleSamples":
        marked = self._map_chunks(step)
        return SingleSamples(marked.map(traced(_kept)), self._size, self._budget, marked)


def _kept(chunk: Any, keep: Any) -> Any:
    rows = tf.where(keep)[:, 0]
    return tf.nest.map_structure(lambda leaf: tf.gather(leaf, rows), chunk)
