"""Faster iteration from Python.

For every element, TensorFlow's eager iterator walks the spec and sets each tensor's shape again,
which takes longer than making the batch. Ours only rebuilds the nest. It stays an instance of
TensorFlow's class, so `tf.function` and checkpoints take it as they would the original.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from rwrl_data.support import nests


def speed_up(iterator: Any) -> Any:
    """Speeds up an iterator over dense tensors, in place."""
    if tf.executing_eagerly() and tf.config.experimental.get_synchronous_execution():
        iterator.next_eagerly = _eager_step(iterator)
        iterator.__class__ = _quick(iterator.__class__)
    return iterator


@functools.cache
def _quick(iterator_class: type) -> type:
    class QuickIterator(iterator_class):  # type: ignore[misc]
        @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
        def __next__(self) -> Any:
            return self.next_eagerly() if tf.executing_eagerly() else super().__next__()

    return QuickIterator


def _eager_step(iterator: Any) -> Callable[[], Any]:
    resource = tf.nest.flatten(iterator, expand_composites=True)[0]
    leaves = tf.nest.flatten(iterator.element_spec)
    types = [leaf.dtype.as_datatype_enum for leaf in leaves]
    shapes = [leaf.shape.as_list() for leaf in leaves]
    build = nests.builder(tf.nest.pack_sequence_as(iterator.element_spec, range(len(leaves))))
    get_next = tf.raw_ops.IteratorGetNext

    def step() -> Any:
        try:
            return build(get_next(iterator=resource, output_types=types, output_shapes=shapes))
        except tf.errors.OutOfRangeError:
            raise StopIteration from None

    return step
