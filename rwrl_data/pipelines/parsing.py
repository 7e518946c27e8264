"""Records to a block, in TensorFlow ops. It makes the checks that `RecordCodec.decode` makes."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from rwrl_data.core.arrays import TEXT
from rwrl_data.core.layout import DISCOUNT, REWARD, Leaf
from rwrl_data.core.nests import Path
from rwrl_data.formats.rwrl_record import FIRST, LAST, MIDDLE, STEP_TYPE, RecordCodec, stored_kind
from rwrl_data.pipelines.block import Block, Table, make_block
from rwrl_data.pipelines.graph import Tensor
from rwrl_data.views.fields import Fields

_FEATURE_DTYPES = {"float list": tf.float32, "int64 list": tf.int64, "bytes list": tf.string}


class Records(NamedTuple):
    """Serialized episodes, their places, and what a manifest says of them (`steps` 0: nothing)."""

    content: Tensor
    path: Tensor
    number: Tensor
    index: Tensor
    steps: Tensor
    transitions: Tensor
    first_step: Tensor
    ended: Tensor


def parse_block(records: Records, codec: RecordCodec, fields: Fields) -> Block:
    wanted = {
        codec.keys[leaf.path]: tf.io.RaggedFeature(
            _FEATURE_DTYPES[stored_kind(leaf.dtype)], row_splits_dtype=tf.int64
        )
        for leaf in fields.leaves
    }
    wanted[STEP_TYPE] = tf.io.RaggedFeature(tf.float32, row_splits_dtype=tf.int64)
    features = tf.io.parse_example(records.content, wanted)
    step_types = features[STEP_TYPE]
    rewards, discounts = features[codec.keys[REWARD]], features[codec.keys[DISCOUNT]]
    counts = tf.stack([x.row_lengths() for x in (step_types, rewards, discounts)])
    rows = tf.reduce_sum(counts, 0) - tf.reduce_min(counts, 0) - tf.reduce_max(counts, 0)
    listed, typed = records.steps > 0, step_types.row_lengths() > 0

    # TensorFlow would escape quotes in these.
    faults = {
        f"`{codec.keys[leaf.path]}` is missing, or lacks {leaf.width:,} values for each row": (
            _sizes(features[codec.keys[leaf.path]], leaf) != rows * _size_of_row(leaf)
        )
        for leaf in fields.leaves
    }
    faults[f"`{STEP_TYPE}` lacks one value for each row"] = typed & (counts[0] != rows)
    faults["the episode has no step"] = ~listed & (rows < 2)
    faults["the length differs from that in the manifest"] = listed & (
        rows != records.transitions + 1
    )
    padded = tf.pad(step_types.values, [[1, 1]])
    first = tf.where(typed, tf.gather(padded, step_types.row_starts() + 1), float(FIRST))
    last = tf.where(typed, tf.gather(padded, step_types.row_limits()), float(LAST))
    marks = tf.cumsum(tf.cast(padded != MIDDLE, tf.int32))
    marked = tf.gather(marks, step_types.row_limits()) - tf.gather(marks, step_types.row_starts())
    allowed = tf.cast(first == FIRST, tf.int32) + tf.cast(last == LAST, tf.int32)
    faults[f"`{STEP_TYPE}` is not that of one episode"] = typed & (marked != allowed)

    with tf.control_dependencies([_refuse(records, faults)]):
        rows = tf.identity(rows)
    leaves: dict[Path, Tensor] = {
        leaf.path: _rows(features[codec.keys[leaf.path]].values, leaf, tf.reduce_sum(rows))
        for leaf in fields.leaves
    }
    terminated = tf.gather(leaves[DISCOUNT], tf.cumsum(rows) - 1) == 0
    table = Table(
        start=tf.cumsum(rows, exclusive=True),
        rows=rows,
        steps=tf.where(listed, records.steps, rows - 1),
        transitions=rows - 1,
        first_step=tf.where(listed, records.first_step, tf.cast(first != FIRST, tf.int64)),
        index=records.index,
        ended=tf.where(listed, records.ended, terminated | (last == LAST)),
    )
    return make_block(table, leaves, fields)


def _refuse(records: Records, faults: dict[str, Tensor]) -> Tensor:
    """An op that fails, naming the first faulty record and its first fault."""
    found = tf.stack(list(faults.values()), axis=1)
    first = tf.argmax(tf.cast(tf.reshape(found, [-1]), tf.int32))
    record, fault = first // len(faults), first % len(faults)
    message = tf.strings.join(
        [
            records.path[record],
            ", record ",
            tf.strings.as_string(records.number[record]),
            ": ",
            tf.gather(list(faults), fault),
            ". Fetch or write the shard again.",
        ]
    )
    return tf.raw_ops.Assert(condition=~tf.reduce_any(found), data=[message])


def _is_raw(leaf: Leaf) -> bool:
    return stored_kind(leaf.dtype) == "bytes list" and leaf.dtype != TEXT


def _size_of_row(leaf: Leaf) -> int:
    return leaf.width * (leaf.dtype.itemsize if _is_raw(leaf) else 1)


def _sizes(feature: Tensor, leaf: Leaf) -> Tensor:
    """Each record's number of values, or of bytes for raw numbers."""
    if not _is_raw(leaf):
        return feature.row_lengths()
    sizes = feature.with_values(tf.cast(tf.strings.length(feature.values), tf.int64))
    return tf.reduce_sum(sizes, axis=1)


def _rows(values: Tensor, leaf: Leaf, count: Tensor) -> Tensor:
    if _is_raw(leaf):
        # Not every release of TensorFlow decodes unsigned types or booleans.
        signed = tf.as_dtype(np.dtype(f"i{leaf.dtype.itemsize}"))
        values = tf.io.decode_raw(tf.strings.reduce_join(values), signed)
        values = values != 0 if leaf.dtype == bool else tf.bitcast(values, tf.as_dtype(leaf.dtype))
    return tf.reshape(values, [count, *leaf.shape])
