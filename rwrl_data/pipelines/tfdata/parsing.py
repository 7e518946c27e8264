"""Records to a block, in TensorFlow ops. It checks the sizes of all that it reads."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from rwrl_data.files.locations import ChangedError
from rwrl_data.formats.rwrl.record import FIRST, LAST, MIDDLE, STEP_TYPE, RecordCodec, stored_kind
from rwrl_data.pipelines.tfdata.backend import TENSORFLOW
from rwrl_data.pipelines.tfdata.graph import traced
from rwrl_data.pipelines.tfdata.identity import differ_from_hashes
from rwrl_data.store.backend import Tensor
from rwrl_data.store.fixed import EpisodeIndex
from rwrl_data.store.layout import DISCOUNT, REWARD, Layout, Leaf
from rwrl_data.support.arrays import TEXT

_FEATURE_DTYPES = {"float list": tf.float32, "int64 list": tf.int64, "bytes list": tf.string}
_CHANGED = str(ChangedError.of("the shard"))
_STEP_TYPES = Leaf((STEP_TYPE,), (), np.dtype(np.float32), per_observation=True)


class Block(NamedTuple):
    """Episodes that are shuffled together: what a `FixedStore` is made of, as tensors."""

    episodes: EpisodeIndex
    slabs: tuple[Tensor, ...]


class RecordBatch(NamedTuple):
    """Serialized episodes, their places, and what a manifest says of them (`steps` 0: nothing)."""

    content: Tensor
    path: Tensor
    number: Tensor
    index: Tensor
    hash: Tensor
    steps: Tensor
    transitions: Tensor
    first_step: Tensor
    ended: Tensor


def parse_blocks(
    batches: tf.data.Dataset, per_block: Tensor, codec: RecordCodec, layout: Layout
) -> tf.data.Dataset:
    """A `Block` for each `per_block` of the `RecordBatch`es.

    Parsing holds its input several times over, so it takes little at once, which also stays in the
    cache. tf.data can batch tensors of different lengths only as ragged variants.
    """
    kinds: list[Block] = []

    @traced
    def parse(records: RecordBatch) -> Any:
        kinds.append(_parse_records(records, codec, layout))
        return tuple(
            tf.raw_ops.RaggedTensorToVariant(
                rt_nested_splits=[], rt_dense_values=values, batched_input=False
            )
            for values in tf.nest.flatten(kinds[-1])
        )

    def concatenate(variants: Tensor, like: Tensor) -> Tensor:
        _, values = tf.raw_ops.RaggedTensorFromVariant(
            encoded_ragged=variants, input_ragged_rank=0, output_ragged_rank=1, Tvalues=like.dtype
        )
        values.set_shape([None, *like.shape[1:]])
        return values

    @traced
    def assemble(*variants: Tensor) -> Block:
        parts = map(concatenate, variants, tf.nest.flatten(kinds[-1]))
        episodes, slabs = tf.nest.pack_sequence_as(kinds[-1], list(parts))
        first_rows = tf.cumsum(episodes.transition_counts + 1, exclusive=True)
        return Block(episodes._replace(first_rows=first_rows), slabs)

    return batches.map(parse).batch(per_block).map(assemble)


def _parse_records(records: RecordBatch, codec: RecordCodec, layout: Layout) -> Block:
    """Parses a batch of records. `layout` says which of the codec's leaves are wanted."""
    parsed = [*layout.leaves, _STEP_TYPES]
    keys = [*(codec.keys[leaf.path] for leaf in layout.leaves), STEP_TYPE]
    values, bounds = _parse(records.content, keys, parsed)
    sizes = bounds[:, 1:] - bounds[:, :-1]
    paths = [leaf.path for leaf in parsed]
    counts = tf.gather(sizes, [paths.index(path) for path in (REWARD, DISCOUNT, _STEP_TYPES.path)])
    rows = tf.reduce_sum(counts, 0) - tf.reduce_min(counts, 0) - tf.reduce_max(counts, 0)
    listed, typed = records.steps > 0, sizes[-1] > 0
    wrong_sizes = sizes != rows * np.array([[_size_of_row(leaf)] for leaf in parsed], np.int64)

    starts, limits = bounds[-1, :-1], bounds[-1, 1:]
    step_types = tf.pad(values[-1], [[1, 1]])
    first = tf.where(typed, tf.gather(step_types, starts + 1), float(FIRST))
    last = tf.where(typed, tf.gather(step_types, limits), float(LAST))
    marks = tf.cumsum(tf.cast(step_types != MIDDLE, tf.int32))
    marked = tf.gather(marks, limits) - tf.gather(marks, starts)
    allowed = tf.cast(first == FIRST, tf.int32) + tf.cast(last == LAST, tf.int32)

    # TensorFlow would escape quotes in these.
    causes = [
        f"`{key}` is missing, or lacks {leaf.width:,} values for each row"
        for key, leaf in zip(keys, layout.leaves, strict=False)
    ]
    others = {
        f"`{STEP_TYPE}` is not that of one episode": typed
        & (wrong_sizes[-1] | (marked != allowed)),
        "the episode has no step": ~listed & (rows < 2),
        "the length differs from that in the manifest": listed & (rows != records.transitions + 1),
    }
    causes = [_CHANGED, *(f"{x}. Fetch or write the shard again." for x in (*causes, *others))]
    changed = differ_from_hashes(records.content, records.hash)
    faults = tf.concat([[changed], wrong_sizes[:-1], tf.stack(list(others.values()))], axis=0)
    with tf.control_dependencies([_refuse(records, causes, faults)]):
        rows = tf.identity(rows)
    total, ends = tf.reduce_sum(rows), tf.cumsum(rows)
    leaves = {x.path: _rows(v, x, total) for x, v in zip(layout.leaves, values, strict=False)}
    terminated = tf.gather(leaves[DISCOUNT], ends - 1)[:, 0] == 0
    index = EpisodeIndex(
        first_rows=ends - rows,
        lengths=tf.where(listed, records.steps, rows - 1),
        transition_counts=rows - 1,
        observation_counts=rows,
        first_steps=tf.where(listed, records.first_step, tf.cast(first != FIRST, tf.int64)),
        ended=tf.where(listed, records.ended, terminated | (last == LAST)),
        numbers=records.index,
    )
    # A record has step t in row t + 1, and a last step that is no transition in row 0. Otherwise
    # the last row keeps the last step, as the closing row's action must; plans read no more of it.
    in_last_rows = tf.where(index.lengths < rows, ends - 1, index.first_rows)
    step_rows = tf.tensor_scatter_nd_update(tf.range(1, total + 1), ends[:, None] - 1, in_last_rows)
    parts: list[list[Tensor]] = [[] for _ in layout.widths]
    for leaf in layout.leaves:
        stored = leaves[leaf.path]
        aligned = stored if leaf.per_observation else tf.gather(stored, step_rows)
        parts[layout.columns[leaf.path].slab].append(aligned)
    return Block(index, tuple(map(TENSORFLOW.concatenate, parts)))


def _parse(content: Tensor, keys: list[str], leaves: list[Leaf]) -> tuple[list[Tensor], Tensor]:
    """Each key's values, and a matrix of where each record's begin: in bytes for raw numbers."""
    # The raw op spares a ragged tensor for each key, which would double the time to trace.
    parsed = tf.raw_ops.ParseExampleV2(
        serialized=content,
        names=[],
        sparse_keys=[],
        dense_keys=[],
        ragged_keys=keys,
        dense_defaults=[],
        num_sparse=0,
        sparse_types=[],
        ragged_value_types=[_FEATURE_DTYPES[stored_kind(leaf.dtype)] for leaf in leaves],
        ragged_split_types=[tf.int64] * len(keys),
        dense_shapes=[],
    )
    values, bounds = parsed.ragged_values, list(parsed.ragged_row_splits)
    for number, leaf in enumerate(leaves):
        if _is_raw(leaf):
            ends = tf.cumsum(tf.cast(tf.strings.length(values[number]), tf.int64))
            bounds[number] = tf.gather(tf.pad(ends, [[1, 0]]), bounds[number])
    return values, tf.stack(bounds)


def _refuse(records: RecordBatch, causes: list[str], faults: Tensor) -> Tensor:
    """An op that fails at the first true of `faults` [causes, records], and names it."""
    found = tf.reshape(tf.transpose(faults), [-1])
    first = tf.argmax(tf.cast(found, tf.int32))
    record, cause = first // len(causes), first % len(causes)
    message = tf.strings.join(
        [
            records.path[record],
            ", record ",
            tf.strings.as_string(records.number[record]),
            ": ",
            tf.gather(causes, cause),
        ]
    )
    return tf.raw_ops.Assert(condition=~tf.reduce_any(found), data=[message])


def _is_raw(leaf: Leaf) -> bool:
    return stored_kind(leaf.dtype) == "bytes list" and leaf.dtype != TEXT


def _size_of_row(leaf: Leaf) -> int:
    return leaf.width * (leaf.dtype.itemsize if _is_raw(leaf) else 1)


def _rows(values: Tensor, leaf: Leaf, count: Tensor) -> Tensor:
    if _is_raw(leaf):
        # Not every release of TensorFlow decodes unsigned types or booleans.
        signed = tf.as_dtype(np.dtype(f"i{leaf.dtype.itemsize}"))
        values = tf.io.decode_raw(tf.strings.reduce_join(values), signed)
        values = values != 0 if leaf.dtype == bool else tf.bitcast(values, tf.as_dtype(leaf.dtype))
    return tf.reshape(values, [count, leaf.width])
