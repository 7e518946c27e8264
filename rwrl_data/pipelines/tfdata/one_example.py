"""RL Unplugged's helpers, which work on one serialized episode."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from rwrl_data.files.tfrecord.example import decode_example, kind_of
from rwrl_data.pipelines.reverb_import import as_replay_sample
from rwrl_data.store.backend import Tensor
from rwrl_data.support import nests
from rwrl_data.support.arguments import whole_number
from rwrl_data.support.errors import DataError
from rwrl_data.support.nests import DELIMITER, Nest


def feature_description(example: Tensor, rows: int) -> dict[str, Any]:
    if not tf.executing_eagerly():
        raise AssertionError("A feature description needs the example's value: run it eagerly.")
    rows, description = whole_number("num_timesteps", rows), {}
    for key, values in decode_example(tf.convert_to_tensor(example).numpy()).items():
        if isinstance(values, list):
            raise DataError(f"{key!r} is a {kind_of(values)}. Read such shards with rwrl.dataset.")
        if len(values) % rows:
            raise DataError(
                f"{key!r} has {len(values):,} values, which is not a whole number for each of "
                f"{rows:,} rows. Pass the episode's number of rows as num_timesteps."
            )
        description[key] = tf.io.FixedLenFeature([rows, len(values) // rows], values.dtype)
    return description


def episode_samples(example: Tensor, description: Mapping[str, Any], rows: int) -> tf.data.Dataset:
    for key, feature in description.items():
        if feature.shape[0] != rows:
            raise ValueError(f"{key!r} is described with {feature.shape[0]} rows, not {rows}.")
    parsed = tf.io.parse_single_example(example, description)
    stored = nests.unflatten((tuple(key.split(DELIMITER)), x) for key, x in parsed.items())
    observation, action = stored["observation"], slice_rows(stored["action"], 1, rows)
    sarsa = (
        slice_rows(observation, 0, rows - 1),
        action,
        stored["reward"][1:],
        stored["discount"][1:],
        slice_rows(observation, 1, rows),
        slice_rows(repeat_last_row(action), 1, rows),
    )
    return tf.data.Dataset.from_tensor_slices(as_replay_sample()(sarsa))


def slice_rows(nested: Nest, start: int, end: int) -> Nest:
    return tf.nest.map_structure(lambda leaf: leaf[start:end], nested)


def repeat_last_row(nested: Nest) -> Nest:
    return tf.nest.map_structure(lambda leaf: tf.concat([leaf, leaf[-1:]], axis=0), nested)
