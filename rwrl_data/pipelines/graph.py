"""Dataset ops that tf.data lacks, or has in a slower form."""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import tensorflow as tf

Tensor: TypeAlias = Any
Function = TypeVar("Function", bound=Callable[..., Any])

_PREFETCHED_BATCHES = 16


def traced(function: Function) -> Function:
    """Marks a function for `map` and its kin. AutoGraph would spend seconds rewriting it."""
    return tf.autograph.experimental.do_not_convert(function)  # type: ignore[no-any-return]


def rebatch(chunks: tf.data.Dataset, batch_size: int, drop_remainder: bool) -> tf.data.Dataset:
    """`chunks.unbatch().batch(...)` without the single samples, prepared ahead of the learner."""
    size = batch_size if drop_remainder else None
    spec = tf.nest.map_structure(
        lambda leaf: tf.TensorSpec([size, *leaf.shape[1:]], leaf.dtype), chunks.element_spec
    )
    leaves = tf.nest.flatten(spec)
    with tf.device("CPU"):
        variant = tf.raw_ops.RebatchDatasetV2(  # TensorFlow 2.8 has no Dataset.rebatch.
            input_dataset=tf.data.experimental.to_variant(chunks),
            batch_sizes=tf.constant([batch_size], tf.int64),
            drop_remainder=drop_remainder,
            output_types=[leaf.dtype for leaf in leaves],
            output_shapes=[leaf.shape for leaf in leaves],
        )
    return Wrapped(Wrapped(chunks, variant, spec).prefetch(_PREFETCHED_BATCHES))


class Wrapped(tf.data.Dataset):  # type: ignore[misc]
    """A dataset of dense tensors, or a raw op on top of one, that Python iterates faster.

    For every element, TensorFlow's eager iterator walks the spec and sets each tensor's shape
    again, which takes longer than making the batch. This one only rebuilds the nest.
    """

    def __init__(self, source: tf.data.Dataset, variant: Tensor = None, spec: Any = None) -> None:
        self._source = source
        self._spec = source.element_spec if spec is None else spec
        super().__init__(tf.data.experimental.to_variant(source) if variant is None else variant)

    @property
    def element_spec(self) -> Any:
        return self._spec

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._source]

    def __iter__(self) -> Any:
        iterator = super().__iter__()
        if tf.executing_eagerly() and tf.config.experimental.get_synchronous_execution():
            iterator.__class__ = _quick(iterator.__class__)
            iterator.next_eagerly = _eager_step(iterator)
        return iterator


@functools.cache
def _quick(iterator_class: type) -> type:
    class QuickIterator(iterator_class):  # type: ignore[misc]
        @traced
        def __next__(self) -> Any:
            return self.next_eagerly() if tf.executing_eagerly() else super().__next__()

    return QuickIterator


def _eager_step(iterator: Any) -> Callable[[], Any]:
    resource = tf.nest.flatten(iterator, expand_composites=True)[0]
    leaves = tf.nest.flatten(iterator.element_spec)
    types = [leaf.dtype.as_datatype_enum for leaf in leaves]
    shapes = [leaf.shape.as_list() for leaf in leaves]
    build = _builder(tf.nest.pack_sequence_as(iterator.element_spec, range(len(leaves))))
    get_next = tf.raw_ops.IteratorGetNext

    def step() -> Any:
        try:
            return build(get_next(iterator=resource, output_types=types, output_shapes=shapes))
        except tf.errors.OutOfRangeError:
            raise StopIteration from None

    return step


def _builder(positions: Any) -> Callable[[list[Tensor]], Any]:
    """A function from flat tensors to the nest that holds their `positions`."""
    if isinstance(positions, int):
        return operator.itemgetter(positions)
    if isinstance(positions, dict):
        items = [(key, _builder(child)) for key, child in positions.items()]
        return lambda flat: {key: build(flat) for key, build in items}
    make, fields = getattr(positions, "_make", tuple), [_builder(child) for child in positions]
    return lambda flat: make([build(flat) for build in fields])
