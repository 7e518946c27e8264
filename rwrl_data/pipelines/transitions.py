"""`tf_dataset`: batches of transitions as a pure tf.data graph."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from rwrl_data.core.samples import Transition
from rwrl_data.core.selection import Names
from rwrl_data.loading.order import Order
from rwrl_data.pipelines.block import Alignment, Block, Table, gather, spread
from rwrl_data.pipelines.chunks import batched, chunks
from rwrl_data.pipelines.graph import Tensor
from rwrl_data.pipelines.replay_sample import replay_sample, sample_classes
from rwrl_data.pipelines.source import GraphSource, open_source
from rwrl_data.views.fields import Fields


def tf_dataset(
    source: GraphSource,
    batch_size: int,
    *,
    shuffle_buffer_size: int = 100_000,
    n_step: int = 1,
    gamma: float = 0.99,
    flat: bool = False,
    keys: Names | None = None,
    extras: Names = (),
    seed: int | None = 0,
    shuffle: bool = True,
    epochs: int | None = None,
    shard: tuple[int, int] = (0, 1),
    drop_remainder: bool = False,
    split: str | None = None,
    allow_missing: bool = False,
) -> tf.data.Dataset:
    """Batches of `ReplaySample(info, Transition)`, made by TensorFlow ops alone.

    Shards are shuffled in blocks of about 2.5 to 5 times `shuffle_buffer_size` steps, which mixes
    at least as well as `Dataset.shuffle` of that size. `Episodes` are copied once, and shuffled
    whole. Readers of a `shard` get whole episodes. The other options are those of `transitions`,
    `batches` and `load`.
    """
    order = Order.checked(batch_size, seed, shuffle, epochs, shard, drop_remainder)
    opened = open_source(source, split=split, allow_missing=allow_missing)
    fields = Fields(opened.layout, n_step=n_step, gamma=gamma, flat=flat, keys=keys, extras=extras)
    return batched(chunks(opened, TransitionSampler(fields), order, shuffle_buffer_size), order)


class TransitionSampler:
    """The transitions of `views.transitions`, from a block. `arrange` shapes a sample's data."""

    rows_per_sample = 2
    noun = "transitions"

    def __init__(self, fields: Fields, arrange: Callable[[Transition], Any] = lambda x: x) -> None:
        self.fields, self._arrange = fields, arrange
        sample_classes()  # Reverb is not to be imported while a graph is being traced.

    def counts(self, transitions: Tensor) -> Tensor:
        return transitions

    def reader(self, block: Block, alignment: Alignment) -> Callable[[Tensor, Tensor], Any]:
        fields = self.fields
        computed = computed_extras(block, alignment, fields)

        def read(numbers: Tensor, steps: Tensor) -> Any:
            episodes = gather(block.table, numbers)
            here = alignment.step_rows(episodes, steps)
            if fields.n_step == 1:
                reward, discount = gather((block.reward, block.discount), here)
                following = steps + 1
            else:
                following = tf.minimum(steps + fields.n_step, episodes.transitions)
                reward, discount = _join_steps(block, here, following - steps, fields)
            extras = stored_extras(block, alignment, fields, episodes, steps, following)
            transition = Transition(
                observation=gather(block.observation, episodes.start + steps),
                action=gather(block.action, here),
                reward=reward,
                discount=discount,
                next_observation=gather(block.observation, episodes.start + following),
                extras={**extras, **computed(episodes, steps)} or (),
            )
            return replay_sample(self._arrange(transition), tf.size(steps))

        return read


def stored_extras(
    block: Block,
    alignment: Alignment,
    fields: Fields,
    episodes: Table,
    steps: Tensor,
    following: Tensor,
) -> dict[str, Any]:
    """The stored fields at `steps`, or at the steps `following` them."""
    extras = {}
    for name, stored in fields.stored_extras.items():
        at = following if stored.at_next else steps
        rows = {True: episodes.start + at, False: alignment.step_rows(episodes, at)}
        pairs = zip(stored.leaves, tf.nest.flatten(block.extras[name]), strict=True)
        values = [tf.gather(column, rows[leaf.per_observation]) for leaf, column in pairs]
        extras[name] = tf.nest.pack_sequence_as(block.extras[name], values)
    return extras


def computed_extras(
    block: Block, alignment: Alignment, fields: Fields
) -> Callable[[Table, Tensor], dict[str, Tensor]]:
    """A function from episodes and steps to the extras that no file holds."""
    wants_returns = "return_to_go" in fields.computed_extras
    returns = _returns_to_go(block, alignment, fields.gamma) if wants_returns else None

    def compute(episodes: Table, steps: Tensor) -> dict[str, Tensor]:
        extras = {
            "is_first": episodes.first_step + steps == 0,
            "is_last": (steps + 1 == episodes.transitions) & episodes.ended,
            "timestep": episodes.first_step + steps,
            "episode_index": episodes.index + tf.zeros_like(steps),
        }
        if wants_returns:
            extras["return_to_go"] = tf.gather(returns, alignment.step_rows(episodes, steps))
        return {name: extras[name] for name in fields.computed_extras}

    return compute


def _join_steps(
    block: Block, rows: Tensor, counts: Tensor, fields: Fields
) -> tuple[Tensor, Tensor]:
    ahead = tf.range(tf.reduce_max(counts))
    inside = ahead < counts[:, None]
    spans = rows[:, None] + tf.minimum(ahead, counts[:, None] - 1)
    rewards, discounts = (
        tf.cast(tf.gather(x, spans), tf.float64) for x in (block.reward, block.discount)
    )
    weights = tf.math.cumprod(discounts * fields.gamma, axis=1, exclusive=True)
    reward = tf.reduce_sum(tf.where(inside, weights * rewards, tf.zeros_like(rewards)), axis=1)
    discount = tf.gather(weights * discounts, counts - 1, batch_dims=1)
    return tf.cast(reward, tf.float32), tf.cast(discount, tf.float32)


def _returns_to_go(block: Block, alignment: Alignment, gamma: float) -> Tensor:
    """By row. Each round doubles the number of rewards in every sum."""
    numbers, steps = spread(block.table.steps)
    episodes = gather(block.table, numbers)
    rows, left = alignment.step_rows(episodes, steps), episodes.steps - steps

    def double(reach: Tensor, factor: Tensor, sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        further = tf.where(left > reach, factor * tf.roll(sums, -reach, 0), tf.zeros_like(sums))
        return 2 * reach, factor * factor, sums + further

    longest, rewards = tf.reduce_max(left), tf.cast(tf.gather(block.reward, rows), tf.float64)
    start = tf.constant(1, tf.int64), tf.constant(gamma, tf.float64), rewards
    *_, sums = tf.while_loop(lambda reach, *_: reach < longest, double, start)
    return tf.scatter_nd(rows[:, None], tf.cast(sums, tf.float32), tf.shape(block.reward, tf.int64))
