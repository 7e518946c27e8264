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
    block_in_memory,
    spread,
)
from rwrl_data.pipelines.graph import Tensor, rebatch, traced
from rwrl_data.pipelines.randomness import derive, permutation, root_seed, units
from rwrl_data.pipelines.shard_blocks import shard_blocks

_CHUNK_BYTES = 2**21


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

        @traced
        def chunk(start: Tensor) -> Any:
            picked = picks[start : start + chunk_size]
            return read(tf.gather(episodes, picked), tf.gather(numbers, picked))

        return tf.data.Dataset.range(0, tf.cast(size, tf.int64), chunk_size).map(chunk)

    if isinstance(source, RwrlShards):
        blocks = shard_blocks(source, sampler, order, buffer_size)
        return blocks.flat_map(traced(lambda block, seed: cut(block, seed, IN_RECORDS)))
    reader, readers = order.shard
    share = sampler.counts(source.transition_counts[reader::readers])
    order.refuse_empty_share(int(tf.reduce_sum(share)), sampler.noun)
    whole = block_in_memory(source, range(reader, len(source), readers), fields)
    seed = root_seed(order)
    return units(order, 1).flat_map(
        traced(lambda epoch: cut(whole, derive(seed, epoch), IN_MEMORY))
    )


def batched(dataset: tf.data.Dataset, order: Order) -> tf.data.Dataset:
    """Chunks as the batches that `order` asks for."""
    return rebatch(dataset, order.batch_size, order.drop_remainder or order.epochs is None)
