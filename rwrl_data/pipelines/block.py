"""A block: many episodes as tensors, from which samples are gathered."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from rwrl_data.core import nests
from rwrl_data.core.arrays import TEXT, text_bytes
from rwrl_data.core.catalog import UNFINISHED
from rwrl_data.core.episodes import Episodes
from rwrl_data.core.layout import DISCOUNT, REWARD, Leaf
from rwrl_data.core.nests import Nest, Path
from rwrl_data.pipelines.graph import Tensor
from rwrl_data.views.fields import Fields, Stored


class Table(NamedTuple):
    """What a block knows of each of its episodes, as int64 vectors, and `ended` as booleans."""

    start: Tensor  # Its first row.
    rows: Tensor
    steps: Tensor
    transitions: Tensor
    first_step: Tensor
    index: Tensor
    ended: Tensor


class Block(NamedTuple):
    """Each field is a nest of [rows, ...]. Observation t of an episode is in its row t."""

    table: Table
    observation: Nest
    action: Nest
    reward: Tensor
    discount: Tensor
    extras: dict[str, Nest]


@dataclasses.dataclass(frozen=True)
class Alignment:
    """Step t is in row (t + shift) modulo the episode's rows: 0 in memory, and 1 in a record."""

    shift: int

    def step_rows(self, episodes: Table, steps: Tensor) -> Tensor:
        """The rows of these steps. Past its episode's end, a step stands for the last one."""
        rows = tf.minimum(steps, episodes.steps - 1) + self.shift
        return episodes.start + tf.where(rows < episodes.rows, rows, tf.zeros_like(rows))


IN_MEMORY, IN_RECORDS = Alignment(0), Alignment(1)


class Sampler(Protocol):
    """What the samples of a block are."""

    fields: Fields
    rows_per_sample: int
    noun: str

    def counts(self, transitions: Tensor) -> Tensor:
        """The number of samples in episodes with so many transitions; arrays or tensors."""

    def reader(self, block: Block, alignment: Alignment) -> Callable[[Tensor, Tensor], Any]:
        """A function from episodes of the block, and samples' numbers in them, to the samples."""


def make_block(table: Table, leaves: Mapping[Path, Tensor], fields: Fields) -> Block:
    """Arranges the rows of `fields.leaves`, flattening the observation once for all samples."""

    def nest(stored: Stored) -> Nest:
        return nests.unflatten((x.path[stored.depth :], leaves[x.path]) for x in stored.leaves)

    observation = nest(fields.observation)
    if fields.flat:
        rows = tf.shape(leaves[REWARD])[0]
        columns = [
            tf.reshape(tf.cast(leaves[leaf.path], tf.float32), [rows, leaf.width])
            for leaf in fields.observation.leaves
        ]
        observation = tf.concat(columns, axis=1)
    extras = {name: nest(stored) for name, stored in fields.stored_extras.items()}
    return Block(table, observation, nest(fields.action), leaves[REWARD], leaves[DISCOUNT], extras)


def block_in_memory(episodes: Episodes, numbers: Iterable[int], fields: Fields) -> Block:
    """One block of the episodes with these numbers."""
    indices = np.fromiter(numbers, np.int64)
    share = episodes if len(indices) == len(episodes) else episodes[indices]
    catalog = share.catalog
    table = Table(
        start=catalog.row_offsets[:-1],
        rows=catalog.lengths + 1,
        steps=catalog.lengths,
        transitions=catalog.transition_counts,
        first_step=catalog.first_steps,
        index=indices,
        ended=catalog.endings != UNFINISHED,
    )

    def tensor(leaf: Leaf) -> Tensor:
        rows = share.layout.view(share.blocks, leaf)
        if leaf.dtype == TEXT:
            return tf.constant(text_bytes(rows), tf.string, shape=rows.shape)
        return tf.constant(rows)

    with tf.device("CPU"):
        leaves = {leaf.path: tensor(leaf) for leaf in fields.leaves}
        return make_block(Table(*map(tf.constant, table)), leaves, fields)


def gather(nest: Nest, rows: Tensor) -> Nest:
    return tf.nest.map_structure(lambda values: tf.gather(values, rows), nest)


def spread(counts: Tensor) -> tuple[Tensor, Tensor]:
    """For `counts` items in each episode: each item's episode, and its number within that."""
    episodes = tf.ragged.row_splits_to_segment_ids(tf.concat([[0], tf.cumsum(counts)], axis=0))
    numbers = tf.range(tf.size(episodes, tf.int64))
    return episodes, numbers - tf.gather(tf.cumsum(counts, exclusive=True), episodes)
