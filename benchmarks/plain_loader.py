"""The baseline: the way RWRL shards are usually read, one transition at a time.

It shares no code with the library, so the tests also use it as independent truth.
"""

import collections
from typing import Any

import tensorflow as tf

Info = collections.namedtuple("Info", "key probability table_size priority times_sampled")
Sample = collections.namedtuple("Sample", "info data")


def episode_transitions(record: tf.Tensor, widths: dict[str, int], rows: int) -> tf.data.Dataset:
    features = {key: tf.io.FixedLenFeature([rows, w], tf.float32) for key, w in widths.items()}
    parsed = tf.io.parse_single_example(record, features)
    prefix = "observation:"
    observation = {key[len(prefix) :]: x for key, x in parsed.items() if key.startswith(prefix)}
    action = parsed["action"]
    return tf.data.Dataset.from_tensor_slices(
        (
            {key: x[:-1] for key, x in observation.items()},
            action[1:],
            parsed["reward"][1:],
            parsed["discount"][1:],
            {key: x[1:] for key, x in observation.items()},
            tf.concat([action[2:], action[-1:]], axis=0),
        )
    )


def as_sample(*sarsa: Any) -> Sample:
    one = tf.constant(1.0, tf.float64)
    info = Info(tf.constant(0, tf.uint64), one, tf.constant(1, tf.int64), one, tf.constant(1))
    return Sample(info, sarsa)


def feature_widths(path: str, rows: int) -> dict[str, int]:
    record = next(iter(tf.data.TFRecordDataset(path)))
    features = tf.train.Example.FromString(record.numpy()).features.feature
    return {key: len(feature.float_list.value) // rows for key, feature in features.items()}


def flatten_observations(sample: Any) -> Any:
    """What RL Unplugged's notebook does to each sample before it batches them."""

    def flat(observation: dict[str, tf.Tensor]) -> tf.Tensor:
        return tf.concat([tf.reshape(observation[key], [-1]) for key in sorted(observation)], 0)

    observation, action, reward, discount, next_observation = sample.data[:5]
    data = flat(observation), action, reward, discount, flat(next_observation)
    return sample._replace(data=data)


def plain_loader(
    paths: list[str],
    batch_size: int,
    shuffle_buffer_size: int = 100_000,
    rows: int = 1001,
    function: Any = None,
) -> tf.data.Dataset:
    widths = feature_widths(paths[0], rows)
    files = tf.data.Dataset.from_tensor_slices(paths).repeat().shuffle(len(paths))
    parallel = {"cycle_length": tf.data.AUTOTUNE, "block_length": 5}
    samples = (
        files.interleave(tf.data.TFRecordDataset, **parallel)
        .interleave(
            lambda record: episode_transitions(record, widths, rows).map(as_sample),
            num_parallel_calls=tf.data.AUTOTUNE,
            **parallel,
        )
        .prefetch(100)
        .shuffle(shuffle_buffer_size)
    )
    return (samples.map(function) if function else samples).batch(batch_size)
