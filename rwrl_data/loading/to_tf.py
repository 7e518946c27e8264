"""A loader's batches as a `tf.data.Dataset`."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from rwrl_data.support import nests
from rwrl_data.support.arrays import TEXT, Array, text_bytes


def as_tf_dataset(
    start: Callable[[], Iterator[Any]], example: Any, batch_size: int | None
) -> tf.data.Dataset:
    """`start` begins a pass over batches that have the structure of `example`."""
    leaves = tf.nest.flatten(example)
    dtypes = tuple(tf.as_dtype(leaf.dtype) for leaf in leaves)
    shapes = tuple(tf.TensorShape([batch_size, *leaf.shape[1:]]) for leaf in leaves)
    structure = nests.map_leaves(lambda _: 0, example)

    def flat_batches() -> Iterator[tuple[Array, ...]]:
        return (tuple(map(for_tensorflow, tf.nest.flatten(batch))) for batch in start())

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def nested(*tensors: Any) -> Any:
        return tf.nest.pack_sequence_as(structure, tensors)

    # With dtypes and shapes, tensors take over the arrays' memory. With a signature, they copy it.
    return tf.data.Dataset.from_generator(flat_batches, dtypes, shapes).map(nested)


def for_tensorflow(leaf: Array) -> Array:
    return np.array(text_bytes(leaf), object).reshape(leaf.shape) if leaf.dtype == TEXT else leaf
