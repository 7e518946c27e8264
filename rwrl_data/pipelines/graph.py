"""Dataset ops that tf.data lacks, or has in a slower form."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import tensorflow as tf

from rwrl_data.pipelines.eager import quicken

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
    """A dataset of dense tensors, or a raw op on top of one, that Python iterates faster."""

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
        return quicken(super().__iter__())
