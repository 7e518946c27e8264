"""Noticing within the graph that another dataset has taken the place of the one that was opened.

The graph opens shards by their paths in every epoch, and no op tells a file's age or inode. So it
compares content: each shard's first record, and the manifest's head, where `save` puts a checksum
of all records.
"""

import glob
from collections.abc import Sequence

import tensorflow as tf

from rwrl_data.files.locations import ChangedError
from rwrl_data.formats.rwrl.manifest import HEAD_LINES
from rwrl_data.formats.rwrl.reading import RwrlShards
from rwrl_data.pipelines.tfdata.graph import traced
from rwrl_data.store.backend import Tensor

UNKNOWN_HASH = -1


def record_hash(record: bytes) -> int:
    with tf.init_scope(), tf.device("CPU"):
        return int(_hashes(record))


def differ_from_hashes(records: Tensor, hashes: Tensor) -> Tensor:
    """For each record, whether it has a known hash and doesn't match it."""
    known = tf.where(hashes != UNKNOWN_HASH)
    found = _hashes(tf.gather_nd(records, known))
    return tf.tensor_scatter_nd_update(hashes, known, found) != hashes


def manifest_checks(dataset: RwrlShards) -> tf.data.Dataset:
    """An endless dataset. Making an element fails unless the manifests are those of the opening."""
    heads = {str(file): head for file, head in dataset.manifest_heads.items()}
    present = [path for path, head in heads.items() if head is not None]
    absent = [glob.escape(path) for path, head in heads.items() if head is None]
    expected: Sequence[bytes] = [line for head in heads.values() for line in head or ()]
    message = str(ChangedError.of(dataset.request.name))

    @traced
    def lines_now(_: Tensor) -> tf.data.Dataset:
        paths = tf.constant(present, tf.string)
        if absent:
            paths = tf.concat([paths, tf.io.matching_files(absent)], 0)
        lines = tf.data.Dataset.from_tensor_slices(paths).flat_map(traced(_head))
        # The blank line first makes a batch even where there is no manifest.
        return tf.data.Dataset.from_tensors(b"").concatenate(lines).batch(len(expected) + 2)

    @traced
    def check(lines: Tensor) -> Tensor:
        is_same = tf.strings.reduce_join(lines, separator="\n") == b"\n".join([b"", *expected])
        with tf.control_dependencies([tf.raw_ops.Assert(condition=is_same, data=[message])]):
            return tf.identity(is_same)

    return tf.data.Dataset.range(2**62).flat_map(lines_now).map(check)


def _head(path: Tensor) -> tf.data.Dataset:
    return tf.data.TextLineDataset(path, buffer_size=2**10).take(HEAD_LINES)


def _hashes(records: Tensor) -> Tensor:
    return tf.strings.to_hash_bucket_fast(records, 2**62)
