"""TensorFlow's operations, on which plans and the kernel's twins run inside a graph."""

import itertools
from collections.abc import Callable, Sequence

import tensorflow as tf

from rwrl_data.store.backend import Backend, State, Tensor
from rwrl_data.store.layout import Column
from rwrl_data.transforms.tensors import TensorFlowArithmetic


class TensorFlowBackend(TensorFlowArithmetic):
    take = staticmethod(tf.gather)
    where = staticmethod(tf.where)

    def arange(self, size: Tensor) -> Tensor:
        return tf.range(size, dtype=tf.int64)

    def cumsum(self, counts: Tensor) -> Tensor:
        return tf.cumsum(counts)

    def sum(self, counts: Tensor) -> Tensor:
        return tf.reduce_sum(counts)

    def upper_bound(self, steps: Tensor) -> Tensor:
        return tf.maximum(tf.reduce_max(steps), 1)

    def common_value(self, counts: Tensor) -> int:
        known = tf.get_static_value(counts)
        return 0 if known is None else Backend().common_value(known)

    def cut(self, values: Tensor, columns: Sequence[Column]) -> list[Tensor]:
        # One op for all parts. An empty one may share its start with a neighbour.
        edges = sorted({0, values.shape[-1], *(edge for x in columns for edge in x[1:])})
        sizes = [stop - start for start, stop in itertools.pairwise(edges)]
        parts = tf.split(values, sizes, axis=-1) if len(sizes) > 1 else [values]
        by_start = dict(zip(edges, parts, strict=False))
        return [by_start[x.start] if x.stop > x.start else values[..., :0] for x in columns]

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        return tf.concat(parts, axis=-1) if len(parts) > 1 else parts[0]

    def unflatten(self, values: Tensor, shape: tuple[int, ...]) -> Tensor:
        if len(shape) < 2:
            return values if shape else tf.squeeze(values, -1)
        return tf.reshape(values, [tf.shape(values)[0], *values.shape[1:-1], *shape])

    def merge_last_axes(self, values: Tensor) -> Tensor:
        *leading, steps, width = values.shape[1:]
        return tf.reshape(values, [tf.shape(values)[0], *leading, steps * width])

    def loop(self, count: Tensor, step: Callable[[Tensor, State], State], state: State) -> State:
        final: State = tf.while_loop(
            lambda number, _: number < count,
            lambda number, state: (number + 1, step(number, state)),
            (tf.constant(0, tf.int64), state),
            parallel_iterations=1,  # So that memory doesn't grow with the count.
        )[1]
        return final

    def search(self, bounds: Tensor, values: Tensor) -> Tensor:
        return tf.searchsorted(bounds, values, side="right", out_type=tf.int64)


TENSORFLOW = TensorFlowBackend()
