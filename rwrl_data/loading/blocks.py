"""Blocks: the episodes that a stream holds and shuffles together, within its budget of memory."""

import math

import numpy as np

from rwrl_data.formats.reader import Reader
from rwrl_data.loading.order import Order
from rwrl_data.support.arrays import TEXT, Array

# Two blocks are held at once. The rest is for batches, the record in hand and the allocator.
_BLOCK_SHARE = 0.4
_BATCHES_HELD = 5  # The caller's, and the one being made with its parts and temporaries.
# Bookkeeping: a step's index in the shuffle, and an episode's entry in the catalog.
_STEP_BYTES, _EPISODE_BYTES = 24, 600


class BlockDealer:
    """Each epoch deals the reader's episodes, at random, into blocks of about equal size."""

    def __init__(self, source: Reader, order: Order, memory: int, batch_bytes: int) -> None:
        self._order, contents = order, source.contents
        reader, readers = order.shard
        self._records = np.arange(reader, len(contents.sizes), readers)
        order.refuse_empty_share(len(self._records), "episodes")
        self._sizes = _sizes(source, self._records)
        largest, for_batches = int(self._sizes.max(initial=0)), _BATCHES_HELD * batch_bytes
        limit = min(int(memory * _BLOCK_SHARE), (memory - for_batches) // 2)
        if 2 * largest > limit:
            needed = max(math.ceil(2 * largest / _BLOCK_SHARE), 4 * largest + for_batches)
            raise ValueError(
                f"memory is {memory:,} bytes, but episodes of {largest:,} bytes and batches of "
                f"{batch_bytes:,} need at least {needed:,}."
            )
        total = int(self._sizes.sum())
        self.most_rows = min(total, limit) // source.layout.row_bytes
        self.blocks_per_epoch = 1 if total <= limit else math.ceil(total / (limit - largest))
        # A gzipped shard is inflated from its start for each block that needs it. So its episodes
        # are dealt in consecutive runs: large enough to bound that work, small enough to mix well.
        passed = np.cumsum(self._sizes) // max(limit // 32, 1)
        shards = contents.files[self._records]
        opens_run = (np.diff(passed, prepend=-1) != 0) | (np.diff(shards, prepend=-1) != 0)
        is_sequential = contents.is_sequential[self._records]
        self._run_of = np.cumsum(opens_run | ~is_sequential) - 1
        self.rereads_files = self.blocks_per_epoch > 1 and bool(is_sequential.any())
        self._dealt: tuple[int, Array, Array] | None = None

    def block(self, number: int) -> Array:
        """The records of a block, ascending."""
        epoch, within = divmod(number, self.blocks_per_epoch)
        if self._dealt is None or self._dealt[0] != epoch:
            places = self._order.permutation(int(self._run_of.max(initial=0)) + 1, epoch)
            dealt = np.argsort(places[self._run_of], kind="stable")
            before = np.cumsum(self._sizes[dealt]) - self._sizes[dealt]
            self._dealt = epoch, dealt, before * self.blocks_per_epoch // max(self._sizes.sum(), 1)
        _, dealt, block_of = self._dealt
        members = np.sort(dealt[slice(*np.searchsorted(block_of, [within, within + 1]))])
        return self._records[members]


def _sizes(source: Reader, records: Array) -> Array:
    """Estimates each episode's bytes in memory from its size in the file."""
    if not len(records):
        return records
    layout, lengths = source.layout, source.contents.sizes[records]
    [(leaves, entry)] = source.episodes_at(records[[lengths.argmax()]])
    rows = np.ceil(lengths * (entry.length + 1) / lengths.max()).astype(np.int64) + 1
    strings = sum(leaf.width for leaf in layout.leaves if leaf.dtype == TEXT)
    text = lengths + rows * strings * 64 if strings else 0
    frames = sum(leaves[path].nbytes for path in layout.encoded) // entry.length
    return rows * (layout.row_bytes + frames + _STEP_BYTES) + _EPISODE_BYTES + text
