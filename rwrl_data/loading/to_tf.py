"""A loader's batches as a `tf.data.Dataset`."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from rwrl_data.support import nests
from rwrl_data.support.arrays import TEXT, Array, text_bytes


def as_tf_dataset(
    start: Callable[[], Iterator[Any]], example: Any, batch_axes: tuple[int | None, ...]
) -> tf.data.Dataset:
    """`start` begins a pass over batches that have the structure of `example`."""
    leaves = tf.nest.flatten(example)
    dtypes = [tf.as_dtype(leaf.dtype) for leaf in leaves]
    shapes = [[*batch_axes, *leaf.shape[1:]] for leaf in leaves]
    structure = nests.map_leaves(lambda _: 0, example)
    # `from_generator` copies what it is given, while `numpy_function` takes the arrays' memory
    # over. So the generator gives only a number, for which the function then has the batch.
    waiting: dict[int, list[Array]] = {}
    numbers = itertools.count()

    def numbered() -> Iterator[int]:
        for batch in start():
            waiting[number := next(numbers)] = list(map(for_tensorflow, tf.nest.flatten(batch)))
            yield number

    def batch_of(number: Any) -> Any:
        tensors = tf.nest.flatten(
            tf.numpy_function(lambda x: waiting.pop(int(x)), [number], dtypes)
        )
        for tensor, shape in zip(tensors, shapes, strict=True):
            tensor.set_shape(shape)
        return tf.nest.pack_sequence_as(structure, tensors)

    dataset = tf.data.Dataset.from_generator(numbered, output_signature=tf.TensorSpec([], tf.int64))
    options = tf.data.Options()
    if hasattr(options.experimental_optimization, "inject_prefetch"):  # Not in TensorFlow 2.8.
        options.experimental_optimization.inject_prefetch = False  # The state would run ahead.
    return dataset.map(tf.autograph.experimental.do_not_convert(batch_of)).with_options(options)


def for_tensorflow(leaf: Array) -> Array:
    return np.array(text_bytes(leaf), object).reshape(leaf.shape) if leaf.dtype == TEXT else leaf
