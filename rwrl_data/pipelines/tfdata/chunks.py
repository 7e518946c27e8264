"""From a source to shuffled chunks of samples: the engine's sampler, plan and gather as a graph."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from rwrl_data.core.episodes import Episodes, episode_store
from rwrl_data.formats.rwrl.reading import RwrlShards
from rwrl_data.loading.order import Order
from rwrl_data.pipelines.tfdata.backend import TENSORFLOW
from rwrl_data.pipelines.tfdata.budget import Budget
from rwrl_data.pipelines.tfdata.graph import derive, permutation, root_seed, traced, units
from rwrl_data.pipelines.tfdata.parsing import Block
from rwrl_data.pipelines.tfdata.shard_blocks import shard_blocks
from rwrl_data.store import kernel
from rwrl_data.store.backend import Runs, Tensor
from rwrl_data.store.fixed import EpisodeIndex, EpisodeStore, FixedStore
from rwrl_data.store.layout import Layout, Leaf
from rwrl_data.support.arrays import ALIGNMENT, TEXT, Array, text_bytes
from rwrl_data.support.errors import warn
from rwrl_data.support.threads import decoding_on, usable_cores
from rwrl_data.views.decoding import decode_batch
from rwrl_data.views.options import Fields, SampleOptions
from rwrl_data.views.plans import Span
from rwrl_data.views.reader import SampleReader

_COPIES_WHILE_OPTIMIZING = 2
_FEW_BYTES = 2**21  # A cache is there to share its pages among processes, so no more is copied.


class Chunks(NamedTuple):
    """All samples of all epochs, in batches of up to `size`, whichever is the fastest to gather."""

    dataset: tf.data.Dataset
    size: int


def chunks(
    source: Episodes | RwrlShards,
    options: SampleOptions,
    span: Span,
    order: Order,
    budget: Budget,
    arrange: Callable[[Any], Any] = lambda samples: samples,
) -> Chunks:
    """A dataset of chunks of samples. `arrange` gives each chunk its final structure."""
    is_parsed = isinstance(source, RwrlShards)
    layout = Layout(Fields(source.layout, options).leaves) if is_parsed else source.layout
    reader, rule = SampleReader(layout, options, span), span.starts
    chunk_size = budget.chunk_size(reader.sample_bytes)

    def store_of(block: Block) -> FixedStore:
        store = FixedStore(TENSORFLOW, layout, block.slabs, block.episodes)
        reader.prepare(store)
        return store

    def cut(store: FixedStore, seed: Tensor) -> tf.data.Dataset:
        counts = rule.counts(TENSORFLOW, store.transition_counts)
        samples, size = Runs.of(TENSORFLOW, counts), tf.cast(tf.reduce_sum(counts), tf.int32)
        picks = permutation(size, seed) if order.shuffle else tf.range(size)

        @traced
        def chunk(start: Tensor) -> Any:
            indices = tf.cast(picks[start : start + chunk_size], tf.int64)
            positions = store.positions_in(*rule.locate(TENSORFLOW, samples, indices))
            batch = reader.read(store, positions)
            if reader.encoded:
                pixels_at = functools.partial(_pixels_at, share)
                batch = decode_batch(batch, reader.spec, reader.encoded, pixels_at, TENSORFLOW)
            return arrange(batch)

        starts = tf.data.Dataset.range(0, tf.cast(size, tf.int64), chunk_size)
        return starts.map(chunk, usable_cores() if reader.encoded else None)

    if isinstance(source, RwrlShards):
        blocks, per_block = shard_blocks(source, reader, order, budget)
        dataset = blocks.flat_map(traced(lambda block, seed: cut(store_of(block), seed)))
        return Chunks(dataset, min(chunk_size, per_block))
    mine = np.arange(order.shard[0], len(source), order.shard[1])
    store = episode_store(source)
    share = store.select(mine)
    count = int(rule.counts(kernel.host, share.transition_counts).sum())
    order.refuse_empty_share(count, span.noun)
    with tf.init_scope(), tf.device("CPU"):
        share, block = _block_in_memory(share, store.index.numbers[mine], reader, budget)
        whole = store_of(block)
    seed = root_seed(order)
    dataset = units(order, 1).flat_map(traced(lambda epoch: cut(whole, derive(seed, epoch))))
    # To optimize a graph, TensorFlow copies its tensors, but not those of a dataset that is an
    # element. Such a dataset goes into every checkpoint, though, so small data is better copied.
    slab_bytes = sum(x.shape.num_elements() * x.dtype.size for x in whole.slabs if x is not None)
    if slab_bytes * _COPIES_WHILE_OPTIMIZING > (_FEW_BYTES if share.is_shared else budget.bytes):
        dataset = tf.data.Dataset.from_tensors(dataset).flat_map(traced(lambda inner: inner))
    return Chunks(dataset, min(chunk_size, count))


def _pixels_at(store: EpisodeStore, wanted: Sequence[tuple[Leaf, Tensor]]) -> list[Tensor]:
    """The graph's one call of Python, since TensorFlow decodes no video."""
    leaves = [leaf for leaf, _ in wanted]

    def decode(*rows: Array) -> list[Array]:
        return decoding_on(1, lambda: store.pixels_at(list(zip(leaves, rows, strict=True))))

    found = tf.numpy_function(decode, [rows for _, rows in wanted], [x.dtype for x in leaves])
    pairs = zip(tf.nest.flatten(found), wanted, strict=True)
    return [tf.ensure_shape(pixels, [*rows.shape, *leaf.shape]) for pixels, (leaf, rows) in pairs]


def _block_in_memory(
    store: EpisodeStore, numbers: Array, reader: SampleReader, budget: Budget
) -> tuple[EpisodeStore, Block]:
    """The store, and its own memory as tensors. Only what TensorFlow can't share is copied."""
    needed = reader.slabs
    slabs = [store.slabs[number] for number in needed]
    copied = sum(x[:1].nbytes for x in slabs if not _is_shareable(x)) * store.num_rows
    if any(x.dtype != TEXT and x.ctypes.data % ALIGNMENT for x in slabs):  # As after unpickling.
        store, copied = store.copy(), store.num_rows * store.layout.row_bytes
    if copied > budget.bytes:
        warn(
            f"TensorFlow needs a copy of {copied:,} bytes of these episodes, which is past "
            f"memory={budget.memory!r}. Save them with rd.save, and pass the folder."
        )
    tensors = tuple(
        _tensor(x) if number in needed else None for number, x in enumerate(store.slabs)
    )
    index = EpisodeIndex(*map(tf.constant, store.index._replace(numbers=numbers)))
    return store, Block(index, tensors)


def _is_shareable(slab: Array) -> bool:
    return slab.size > 0 and slab.dtype.kind in "iuf" and slab.flags.writeable


def _tensor(slab: Array) -> Tensor:
    if slab.dtype == TEXT:
        return tf.constant(text_bytes(slab), tf.string, shape=slab.shape)
    # An older NumPy frees a shared array without the GIL. The TensorFlow of its day shares anyway.
    if _is_shareable(slab) and np.lib.NumpyVersion(np.__version__) >= "1.25.0":
        return tf.experimental.dlpack.from_dlpack(slab.__dlpack__())
    return tf.constant(slab)
