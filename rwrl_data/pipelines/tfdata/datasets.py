"""`tf_dataset` and `tf_sequences`: batches from a pure tf.data graph."""

import tensorflow as tf

from rwrl_data.datasets.dataset import obeys_reading_options
from rwrl_data.files.locations import PathLike
from rwrl_data.loading.order import Order
from rwrl_data.pipelines.reverb_import import as_replay_sample
from rwrl_data.pipelines.tfdata.budget import Budget
from rwrl_data.pipelines.tfdata.chunks import Chunks, chunks
from rwrl_data.pipelines.tfdata.graph import Wrapped, rebatch
from rwrl_data.pipelines.tfdata.source import GraphSource, open_source
from rwrl_data.store.layout import Names
from rwrl_data.views.options import SampleOptions
from rwrl_data.views.plans import SequenceSpan, TransitionSpan


@obeys_reading_options
def tf_dataset(
    source: GraphSource,
    batch_size: int,
    *,
    shuffle_buffer_size: int = 100_000,
    memory: str | int = "2GB",
    n_step: int = 1,
    gamma: float = 0.99,
    flat: bool = False,
    keys: Names | None = None,
    extras: Names = (),
    sums: Names = (),
    frame_stack: int | None = None,
    history: int | None = None,
    seed: int | None = 0,
    shuffle: bool = True,
    epochs: int | None = None,
    shard: tuple[int, int] = (0, 1),
    drop_remainder: bool = False,
    cache: PathLike | None = None,
    split: str | None = None,
    allow_missing: bool = False,
) -> tf.data.Dataset:
    """Batches of `ReplaySample(info, Transition)`, made by TensorFlow ops alone.

    The one exception is frames that stay encoded, which Python decodes within the graph.

    Args:
        source: a path of any format, a URL that TensorFlow reads, or a `Dataset`; or `Episodes`,
            which are shuffled whole.
        batch_size: samples in each of this reader's batches.
        shuffle_buffer_size: shards are mixed at least as well as by `Dataset.shuffle` of this size.
        memory: the most that the graph holds, in bytes or as text such as '512MiB'. A warning says
            if that cuts the shuffle buffer.
        n_step: each transition sums the rewards of so many steps, as `transitions` defines it.
        gamma: γ of that sum, and of the extras that end in `_to_go`.
        flat: makes the observation's leaves one float32 vector, in sorted order.
        keys: the observation's leaves to keep; ':' separates levels. By default all.
        extras: any of `next_action`, `is_first`, `is_last`, `timestep`, `episode_index`,
            `return_to_go`; a stored field NAME, its `NAME_to_go`, and `next_NAME` if it is aligned
            with observations.
        sums: stored extras that are summed over the n steps as the reward is, such as a cost.
        frame_stack: gives each uint8 image an axis of so many frames, the newest last.
        history: gives each leaf of the observations an axis of so many steps, the newest last. The
            first that is held repeats. With `flat`, their vectors follow each other.
        seed: with the epoch, it fixes the order. None draws one.
        shuffle: False gives time order.
        epochs: how often each sample comes, the last batch short. None is endless.
        shard: (i, n) gives reader i of n whole episodes that no other gets. It may be a
            `tf.distribute.InputContext`.
        drop_remainder: only full batches.
        cache: a local folder for the packed episodes, as in `open_dataset`. The graph maps them.
        split: which set of shards to read, where a folder holds several.
        allow_missing: read the shards that are there, though others are missing.

    Returns:
        A `tf.data.Dataset`. `info` is constant, with probability and priority 1.

    Raises:
        FileNotFoundError: no dataset is there.
        DataError: a shard's first records are damaged. A later fault is TensorFlow's own error.
        ValueError: an option is out of its range, or an endless run has no samples.

    Example:
        >>> rd.save(rd.Episodes.example(), "shards")
        >>> sample = next(iter(rd.tf_dataset("shards", 4, n_step=2, flat=True)))
        >>> sample.data.observation.shape.as_list()
        [4, 1]
    """
    order = Order(batch_size, seed, shuffle, epochs, shard, drop_remainder)
    options = SampleOptions(
        n_step=n_step,
        gamma=gamma,
        flat=flat,
        keys=keys,
        extras=extras,
        sums=sums,
        frame_stack=frame_stack,
        history=history,
    )
    budget = Budget(memory, shuffle_buffer_size)
    opened = open_source(
        source, budget, keys, cache=cache, split=split, allow_missing=allow_missing
    )
    samples = chunks(opened, options, TransitionSpan(), order, budget, as_replay_sample())
    return _batched(samples, order, budget)


@obeys_reading_options
def tf_sequences(
    source: GraphSource,
    batch_size: int,
    length: int,
    *,
    stride: int = 1,
    shuffle_buffer_size: int = 100_000,
    memory: str | int = "2GB",
    gamma: float = 0.99,
    flat: bool = False,
    keys: Names | None = None,
    extras: Names = (),
    frame_stack: int | None = None,
    history: int | None = None,
    seed: int | None = 0,
    shuffle: bool = True,
    epochs: int | None = None,
    shard: tuple[int, int] = (0, 1),
    drop_remainder: bool = False,
    cache: PathLike | None = None,
    split: str | None = None,
    allow_missing: bool = False,
) -> tf.data.Dataset:
    """Batches with the fields of Acme's `Step`, each [B, length, ...], for recurrent learners.

    An episode supplies T + 1 rows, the last holding its final observation and zeros. For sequences
    across episodes, write `rd.batches(rd.sequences(...), batch_size).to_tf()`.

    Args:
        source: a path of any format, a URL that TensorFlow reads, or a `Dataset`; or `Episodes`,
            which are shuffled whole.
        batch_size: samples in each of this reader's batches.
        shuffle_buffer_size: shards are mixed at least as well as by `Dataset.shuffle` of this size.
        memory: the most that the graph holds, in bytes or as text such as '512MiB'. A warning says
            if that cuts the shuffle buffer.
        length: the rows of a sequence. There is no padding.
        stride: a sequence starts at every `stride`-th row from which it fits, so above 1 an
            episode's last steps may be missed.
        gamma: γ of the extras that end in `_to_go`.
        flat: makes the observation's leaves one float32 vector, in sorted order.
        keys: the observation's leaves to keep; ':' separates levels. By default all.
        extras: any of `next_action`, `is_first`, `is_last`, `timestep`, `episode_index`,
            `return_to_go`; a stored field NAME, its `NAME_to_go`, and `next_NAME` if it is aligned
            with observations.
        frame_stack: gives each uint8 image an axis of so many frames, the newest last.
        history: gives each leaf of the observations an axis of so many steps, the newest last. The
            first that is held repeats. With `flat`, their vectors follow each other.
        seed: with the epoch, it fixes the order. None draws one.
        shuffle: False gives time order.
        epochs: how often each sample comes, the last batch short. None is endless.
        shard: (i, n) gives reader i of n whole episodes that no other gets. It may be a
            `tf.distribute.InputContext`.
        drop_remainder: only full batches.
        cache: a local folder for the packed episodes, as in `open_dataset`. The graph maps them.
        split: which set of shards to read, where a folder holds several.
        allow_missing: read the shards that are there, though others are missing.

    Returns:
        A `tf.data.Dataset` of `Step`s.

    Raises:
        FileNotFoundError: no dataset is there.
        DataError: a shard's first records are damaged. A later fault is TensorFlow's own error.
        ValueError: an option is out of its range, or an endless run has no samples.

    Example:
        >>> rd.save(rd.Episodes.example(), "shards")
        >>> steps = next(iter(rd.tf_sequences("shards", 1, length=5)))
        >>> steps.reward.numpy().tolist()
        [[1.0, 2.0, 4.0, 8.0, 0.0]]
    """
    order = Order(batch_size, seed, shuffle, epochs, shard, drop_remainder)
    options = SampleOptions(
        gamma=gamma, flat=flat, keys=keys, extras=extras, frame_stack=frame_stack, history=history
    )
    budget, span = Budget(memory, shuffle_buffer_size), SequenceSpan(length, stride)
    opened = open_source(
        source, budget, keys, cache=cache, split=split, allow_missing=allow_missing
    )
    return _batched(chunks(opened, options, span, order, budget), order, budget)


def _batched(samples: Chunks, order: Order, budget: Budget) -> tf.data.Dataset:
    drop_remainder = order.drop_remainder or order.epochs is None
    batches = rebatch(samples.dataset, order.batch_size, drop_remainder, budget)
    options, policies = tf.data.Options(), tf.data.experimental.AutoShardPolicy
    if order.shard[1] > 1:  # This is one reader's share already.
        options.experimental_distribute.auto_shard_policy = policies.OFF
    elif order.epochs is not None:  # Left to itself, tf.distribute would deal out whole epochs.
        options.experimental_distribute.auto_shard_policy = policies.DATA
    else:
        return batches
    return Wrapped(batches.with_options(options))
