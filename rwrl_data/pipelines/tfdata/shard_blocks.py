"""Which records make up which block.

Each epoch deals the shards into groups. A group's shards are read side by side, and its records
are cut into blocks of equal size. A group is the unit that the tf.data service hands to a worker.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from rwrl_data.files.tfrecord.records import RecordFile
from rwrl_data.formats.rwrl.reading import RwrlShards
from rwrl_data.formats.sharded.record_index import Shard
from rwrl_data.loading.order import Order
from rwrl_data.pipelines.tfdata.budget import Budget
from rwrl_data.pipelines.tfdata.graph import derive, permutation, root_seed, traced, units
from rwrl_data.pipelines.tfdata.identity import UNKNOWN_HASH, manifest_checks, record_hash
from rwrl_data.pipelines.tfdata.parsing import RecordBatch, parse_blocks
from rwrl_data.store import kernel
from rwrl_data.store.backend import Tensor
from rwrl_data.store.catalog import UNFINISHED, Catalog, Ending, Entry
from rwrl_data.support.arrays import Array, offsets
from rwrl_data.support.errors import counted, warn
from rwrl_data.support.threads import mapped
from rwrl_data.views.reader import SampleReader

_SHARDS_PER_GROUP = 32
_MOST_OPEN_SHARDS = 2 * _SHARDS_PER_GROUP
_PARSED_BYTES = 2**22
_SAMPLED_BYTES = 2**22  # Over all shards, to estimate the episodes' length.
_UNLISTED = Entry(0, Ending.TRUNCATED)


@dataclasses.dataclass(frozen=True)
class _Survey:
    """What a shard's first records tell about it.

    For a remote or gzipped shard without a manifest the counts are estimated, since counting would
    read it whole.
    """

    shard: Shard
    gzipped: bool
    episodes: float
    transitions: float
    shortest: int  # Of the episodes that were read.
    sizes: Array  # In bytes, of each episode as a record or as rows, whichever is larger.
    first_hash: int


def shard_blocks(
    dataset: RwrlShards, samples: SampleReader, order: Order, budget: Budget
) -> tuple[tf.data.Dataset, int]:
    """Pairs of a block and the seed for its order, for all epochs; and about a block's steps."""
    surveys, fields = _survey_all(dataset), samples.fields
    count_samples = functools.partial(samples.span.starts.counts, kernel.host)
    reader, readers = order.shard
    # Dealing out whole files saves reading, but is fair only if there are enough of them.
    by_file = len(surveys) % readers == 0 or len(surveys) >= 8 * readers
    exact = not by_file or "episode_index" in fields.computed_extras
    counts = [s.shard.count_episodes() if exact else s.shard.num_episodes or 0 for s in surveys]
    first_indices = offsets(np.array(counts, np.int64))
    mine = range(reader, len(surveys), readers) if by_file else range(len(surveys))
    stride, phase = (1, 0) if by_file else (readers, reader)

    catalog = Catalog.of(
        entry
        for survey, count in zip(surveys, counts, strict=True)
        for entry in survey.shard.entries or [_UNLISTED] * count
    )
    transitions = sum(surveys[number].transitions for number in mine) / stride
    in_share = np.concatenate([[], *(np.arange(*first_indices[n : n + 2]) for n in mine)])
    in_share = in_share[phase::stride].astype(np.int64)
    if all(surveys[number].shard.entries is not None for number in mine):
        found = int(count_samples(catalog.transition_counts[in_share]).sum())
    elif count_samples(min(surveys[number].shortest for number in mine)) > 0:
        found = len(mine) if by_file else len(in_share)
    else:  # Some episodes are too short. Whether all are, only reading tells.
        lengths = (entry.num_transitions for entry in _entries(dataset, [surveys[n] for n in mine]))
        shared = itertools.islice(lengths, phase, None, stride)
        found = int(any(count_samples(length) > 0 for length in shared))
    order.refuse_empty_share(found, samples.span.noun)

    length = sum(s.transitions for s in surveys) / max(sum(s.episodes for s in surveys), 1)
    block_size = _block_size(budget.shuffle_buffer_size, order.batch_size, length)
    groups = max(1, min(len(mine) // _SHARDS_PER_GROUP, int(transitions // block_size)))
    batch_bytes = samples.sample_bytes * order.batch_size
    sizes = np.concatenate([[], *(surveys[number].sizes for number in mine)])
    most = _most_episodes(sizes, budget.block_bytes(batch_bytes))
    in_group = len(sizes) / stride / groups
    wanted = math.ceil(min(block_size / max(length, 1), in_group))
    held = math.ceil(in_group / max(math.ceil(in_group / max(most, 1)), 1))
    if len(sizes) and (most == 0 or (order.shuffle and held < wanted)):
        _warn_of_cut(budget, sizes, wanted, held, batch_bytes)
    most_parsed = (
        max(int(min(_PARSED_BYTES, budget.bytes / 100) / sizes.mean()), 1) if len(sizes) else 1
    )
    shards = {
        "path": tf.constant([str(surveys[n].shard.location) for n in mine], tf.string),
        "compression": tf.constant(["GZIP" if surveys[n].gzipped else "" for n in mine], tf.string),
        "first_index": tf.constant([first_indices[n] for n in mine], tf.int64),
        "first_hash": tf.constant([surveys[n].first_hash for n in mine], tf.int64),
        "listed": tf.constant([surveys[n].shard.num_episodes or 0 for n in mine], tf.int64),
        "episodes": tf.constant([surveys[n].episodes / stride for n in mine], tf.float64),
        "transitions": tf.constant([surveys[n].transitions / stride for n in mine], tf.float64),
    }
    columns = (
        catalog.lengths,
        catalog.transition_counts,
        catalog.first_steps,
        catalog.endings != UNFINISHED,
    )
    # One more line, of zeros, serves the records that no manifest lists.
    listing = [tf.constant(np.append(column, np.zeros(1, column.dtype))) for column in columns]

    @traced
    def read_shard(shard: dict[str, Tensor]) -> tf.data.Dataset:
        @traced
        def describe(number: Tensor, content: Tensor) -> RecordBatch:
            index = shard["first_index"] + number
            line = tf.where(number < shard["listed"], index, tf.constant(len(catalog), tf.int64))
            known = tf.where(number == 0, shard["first_hash"], tf.constant(UNKNOWN_HASH, tf.int64))
            listed = (column[line] for column in listing)
            return RecordBatch(content, shard["path"], number, index, known, *listed)

        contents = tf.data.TFRecordDataset(shard["path"], shard["compression"], buffer_size=2**18)
        records = contents.enumerate().map(describe)
        return records if by_file else records.filter(traced(lambda r: r.index % stride == phase))

    @traced
    def read_group(unit: Tensor) -> tf.data.Dataset:
        epoch, group = unit // groups, unit % groups
        seed = derive(root_seed(order), epoch)
        dealt = permutation(len(mine), seed) if order.shuffle else tf.range(len(mine))
        members = dealt[group * len(mine) // groups : (group + 1) * len(mine) // groups]
        chosen = {name: tf.gather(column, members) for name, column in shards.items()}
        blocks = tf.maximum(tf.reduce_sum(chosen["transitions"]) // block_size, 1)
        episodes = tf.reduce_sum(chosen["episodes"])
        blocks = tf.maximum(blocks, tf.math.ceil(episodes / max(most, 1)))
        per_block = tf.maximum(tf.cast(tf.math.ceil(episodes / blocks), tf.int64), 1)
        parts = (per_block - 1) // most_parsed + 1
        records = tf.data.Dataset.from_tensor_slices(chosen).interleave(
            read_shard, cycle_length=_MOST_OPEN_SHARDS if order.shuffle else 1
        )
        batches = records.batch((per_block - 1) // parts + 1)
        numbered = parse_blocks(batches, parts, dataset.codec, samples.layout).enumerate()
        # Check the manifests before a block (to explain a lost shard) and after (to catch a swap).
        checks, seed = manifest_checks(dataset), derive(seed, group)
        checked = tf.data.Dataset.zip((checks, numbered, checks))
        return checked.map(traced(lambda _, pair, __: (pair[1], derive(seed, pair[0]))))

    blocks = units(order, groups).flat_map(read_group).prefetch(1)
    return blocks, int(min(held, wanted) * length)


def _most_episodes(sizes: Array, block_bytes: int) -> int:
    """How many episodes fit in a block, even if they are the largest."""
    return int(np.sort(sizes)[::-1].cumsum().searchsorted(block_bytes, side="right"))


def _warn_of_cut(budget: Budget, sizes: Array, wanted: int, held: int, batch_bytes: int) -> None:
    enough = Budget.enough_for(int(np.sort(sizes)[::-1][: 2 * wanted].sum()), batch_bytes)
    if sizes.max() > budget.block_bytes(batch_bytes):
        cause = f"is too small for one episode of {sizes.max():,.0f} bytes, and will be exceeded"
    else:
        cause = "cuts the shuffle buffer"
    warn(
        f"memory={budget.memory!r} {cause}: batches mix {counted(held, 'episode')} at a time, and "
        f"shuffle_buffer_size={budget.shuffle_buffer_size:,} asks for {wanted:,}. Raise memory to "
        f"{math.ceil(enough / 1e6):,} MB, or lower shuffle_buffer_size."
    )


def _entries(dataset: RwrlShards, surveys: Sequence[_Survey]) -> Iterator[Entry]:
    return (entry for survey in surveys for _, (_, entry) in dataset.shard_episodes(survey.shard))


def _block_size(buffer_size: int, batch_size: int, episode_length: float) -> float:
    """Transitions for a block whose batches hold as many episodes as a sliding buffer's would.

    A sliding buffer keeps a thinning tail of older episodes, and a larger batch sees more of it.
    """
    tail = math.log1p(batch_size * episode_length / buffer_size)
    return max(2.5 * buffer_size, (1.2 + tail) * buffer_size + 4 * episode_length)


def _survey_all(dataset: RwrlShards) -> Sequence[_Survey]:
    """The shards that hold episodes. The first records of each are checked on the way."""
    budget = _SAMPLED_BYTES // len(dataset.shards)
    threads = 0 if dataset.files[0].is_local else 8  # Threads only hide a network's latency.
    surveys = mapped(lambda shard: _survey(dataset, shard, budget), dataset.shards, threads)
    return [survey for survey in surveys if survey.episodes]


def _survey(dataset: RwrlShards, shard: Shard, sampled_bytes: int) -> _Survey:
    with RecordFile(shard.location) as file:
        lengths, record_sizes, first_hash = [], [], UNKNOWN_HASH
        for number, record in enumerate(itertools.islice(file, 64)):
            lengths.append(dataset.decode(shard, number, record)[1].num_transitions)
            record_sizes.append(len(record))
            if number == 0:
                first_hash = record_hash(record)
            if file.bytes_read > sampled_bytes:
                break
        scale = shard.size / file.bytes_read if file.number else 0
        episodes, rows = file.number * scale, np.array(lengths) + 1
        row_bytes = max(dataset.layout.row_bytes, sum(record_sizes) / max(rows.sum(), 1))
        # TensorFlow takes a file that ends before or within a record's header for a whole one.
        if not file.number or (shard.location.is_local and not file.gzipped):
            rows_per_byte = rows.sum() / max(sum(record_sizes), 1)
            rows = np.append(rows, [size * rows_per_byte for size, _ in iter(file.skip, None)])
            episodes = file.number
            shard.check_count(episodes)
    transitions = sum(lengths) * scale
    if shard.entries is not None:
        rows = np.array([entry.num_transitions + 1 for entry in shard.entries])
        transitions = rows.sum() - len(rows)
    count = shard.num_episodes or episodes
    sizes = np.resize(rows, math.ceil(count)) * row_bytes
    shortest = min(lengths, default=0)
    return _Survey(shard, file.gzipped, count, transitions, shortest, sizes, first_hash)
