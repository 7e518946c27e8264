"""Dataset ops that tf.data lacks or has in a slower form, and stateless randomness.

With that, an order rests on the seed alone and survives a checkpoint.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from rwrl_data.loading.order import Order
from rwrl_data.pipelines.tfdata.budget import Budget
from rwrl_data.pipelines.tfdata.eager import speed_up
from rwrl_data.store.backend import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


def traced(function: Function) -> Function:
    """Marks a function for `map` and its kin. AutoGraph would spend seconds rewriting it."""
    return tf.autograph.experimental.do_not_convert(function)


def rebatch(
    chunks: tf.data.Dataset, batch_size: int, drop_remainder: bool, budget: Budget
) -> tf.data.Dataset:
    """`chunks.unbatch().batch(...)` without the single samples, prepared ahead of the learner."""
    leaves = tf.nest.flatten(chunks.element_spec)
    sample_bytes = sum(leaf.shape[1:].num_elements() * leaf.dtype.size for leaf in leaves)
    batches = cut_evenly(chunks, batch_size, drop_remainder)
    return batches.prefetch(budget.prefetched(batch_size * sample_bytes))


def cut_evenly(chunks: tf.data.Dataset, size: int, drop_remainder: bool = True) -> tf.data.Dataset:
    # TensorFlow 2.8 has no Dataset.rebatch.
    options = {"batch_sizes": np.array([size], np.int64), "drop_remainder": drop_remainder}
    return _raw(tf.raw_ops.RebatchDatasetV2, chunks, [size if drop_remainder else None], options)


def unbatch(chunks: tf.data.Dataset) -> tf.data.Dataset:
    """`Dataset.unbatch`, without the time that it spends tracing a function."""
    return _raw(tf.raw_ops.UnbatchDataset, chunks, [], {})


def _raw(
    op: Any, chunks: tf.data.Dataset, first_axes: list[int | None], options: dict[str, Any]
) -> "Wrapped":
    spec = tf.nest.map_structure(
        lambda leaf: tf.TensorSpec([*first_axes, *leaf.shape[1:]], leaf.dtype), chunks.element_spec
    )
    leaves = tf.nest.flatten(spec)
    with tf.device("CPU"):
        variant = op(
            input_dataset=tf.data.experimental.to_variant(chunks),
            output_types=[leaf.dtype for leaf in leaves],
            output_shapes=[leaf.shape for leaf in leaves],
            **options,
        )
    return Wrapped(chunks, variant, spec)


class Wrapped(tf.data.Dataset):  # type: ignore[misc]
    """A dataset of dense tensors, or a raw op on top of one, that Python iterates faster."""

    def __init__(self, source: tf.data.Dataset, variant: Tensor = None, spec: Any = None) -> None:
        self._source = source
        self._spec = source.element_spec if spec is None else spec
        super().__init__(tf.data.experimental.to_variant(source) if variant is None else variant)

    @property
    def element_spec(self) -> Any:
        return self._spec

    def prefetch(self, *arguments: Any, **named: Any) -> Any:
        return Wrapped(super().prefetch(*arguments, **named))

    def _inputs(self) -> list[tf.data.Dataset]:
        """Private, but abstract: every subclass of `Dataset` must have it."""
        return [self._source]

    def __iter__(self) -> Any:
        return speed_up(super().__iter__())


def units(order: Order, per_epoch: int) -> tf.data.Dataset:
    """Numbers for the units of work of all epochs: the one source of a pipeline."""
    return tf.data.Dataset.range(2**62 if order.epochs is None else order.epochs * per_epoch)


def root_seed(order: Order) -> Tensor:
    words = order.entropy().generate_state(2)
    return tf.constant(words.astype(np.int64))


def derive(seed: Tensor, number: Tensor) -> Tensor:
    """An unrelated seed for each number."""
    return tf.random.stateless_uniform([2], [seed[0], seed[1] + number], 0, 2**62, tf.int64)


def permutation(size: Tensor, seed: Tensor) -> Tensor:
    if hasattr(tf.raw_ops, "StatelessShuffle"):  # Six times as fast, but not in TensorFlow 2.8.
        return tf.random.experimental.stateless_shuffle(tf.range(size), seed, alg="philox")
    return tf.argsort(tf.random.stateless_uniform([size], seed, 0, 2**31 - 1, tf.int32))
