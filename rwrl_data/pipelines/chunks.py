"""From a source to shuffled chunks of samples, and from chunks to batches."""

from typing import Any

import tensorflow as tf

from rwrl_data.core.arguments import whole_number
from rwrl_data.core.episodes import Episodes
from rwrl_data.formats.rwrl_shards import RwrlShards
from rwrl_data.loading.order import Order
from rwrl_data.pipelines.block import (
    IN_MEMORY,
    IN_RECORDS,
    Alignment,
    Block,
    Sampler,
    Tensor,
    block_in_memory,
    spread,
)
from rwrl_data.pipelines.randomness import derive, permutation, root_seed, units
from rwrl_data.pipelines.shard_blocks import shard_blocks

_CHUNK_BYTES = 2**21
PREFETCHED_BATCHES = 16


def chunks(
    source: Episodes | RwrlShards, sampler: Sampler, order: Order, shuffle_buffer_size: int
) -> tf.data.Dataset:
    """All samples of all epochs, in batches of whatever size is the fastest to gather."""
    fields = sampler.fields
    buffer_size = whole_number("shuffle_buffer_size", shuffle_buffer_size)
    row_bytes = sum(leaf.width * leaf.dtype.itemsize for leaf in fields.leaves)
    chunk_size = max(1, _CHUNK_BYTES // (row_bytes * sampler.rows_per_sample))

    def cut(block: Block, seed: Tensor, alignment: Alignment) -> tf.data.Dataset:
        episodes, numbers = spread(sampler.counts(block.table.transitions))
        size = tf.size(episodes)
        picks = permutation(size, seed) if order.shuffle else tf.range(size)
        read = sampler.reader(block, alignment)

        def chunk(start: Tensor) -> Any:
            picked = picks[start : start + chunk_size]
            return read(tf.gather(episodes, picked), tf.gather(numbers, picked))

        return tf.data.Dataset.range(0, tf.cast(size, tf.int64), chunk_size).map(chunk)

    if isinstance(source, RwrlShards):
        blocks = shard_blocks(source, sampler, order, buffer_size)
        return blocks.flat_map(lambda block, seed: cut(block, seed, IN_RECORDS))
    reader, readers = order.shard
    share = sampler.counts(source.transition_counts[reader::readers])
    order.refuse_empty_share(int(tf.reduce_sum(share)), sampler.noun)
    whole = block_in_memory(source, range(reader, len(source), readers), fields)
    seed = root_seed(order)
    return units(order, 1).flat_map(lambda epoch: cut(whole, derive(seed, epoch), IN_MEMORY))


def rebatch(dataset: tf.data.Dataset, batch_size: int, drop_remainder: bool) -> tf.data.Dataset:
    """`unbatch().batch(...)` without the single samples. TensorFlow 2.8 has only the raw op."""
    size = batch_size if drop_remainder else None
    spec = tf.nest.map_structure(
        lambda leaf: tf.TensorSpec([size, *leaf.shape[1:]], leaf.dtype), dataset.element_spec
    )
    leaves = tf.nest.flatten(spec)
    with tf.device("CPU"):
        variant = tf.raw_ops.RebatchDatasetV2(
            input_dataset=tf.data.experimental.to_variant(dataset),
            batch_sizes=tf.constant([batch_size], tf.int64),
            drop_remainder=drop_remainder,
            output_types=[leaf.dtype for leaf in leaves],
            output_shapes=[leaf.shape for leaf in leaves],
        )
    return Wrapped(dataset, variant, spec)


def batched(dataset: tf.data.Dataset, order: Order) -> tf.data.Dataset:
    """Chunks as the batches that `order` asks for, prepared ahead of the learner."""
    full = order.drop_remainder or order.epochs is None
    return rebatch(dataset, order.batch_size, full).prefetch(PREFETCHED_BATCHES)


class Wrapped(tf.data.Dataset):  # type: ignore[misc]
    """A dataset op on top of `source`, which it keeps alive along with its functions."""

    def __init__(self, source: tf.data.Dataset, variant: Tensor, spec: Any) -> None:
        self._source, self._spec = source, spec
        super().__init__(variant)

    @property
    def element_spec(self) -> Any:
        return self._spec

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._source]
