"""`ReplaySample` and `SampleInfo`: Reverb's own where it works, and otherwise look-alikes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from rwrl_data.pipelines.reverb_import import reverb_if_working


class SampleInfo(NamedTuple):
    """The fields of Reverb 0.14's."""

    key: Any
    probability: Any
    table_size: Any
    priority: Any
    times_sampled: Any


class ReplaySample(NamedTuple):
    info: Any
    data: Any


_CONSTANTS = {
    "key": (0, tf.uint64),
    "probability": (1, tf.float64),
    "table_size": (1, tf.int64),
    "priority": (1, tf.float64),
    "times_sampled": (1, tf.int32),
}


def sample_classes() -> tuple[Any, Any]:
    """The classes (ReplaySample, SampleInfo)."""
    reverb = reverb_if_working()
    return (reverb.ReplaySample, reverb.SampleInfo) if reverb else (ReplaySample, SampleInfo)


def as_replay_sample(arrange: Callable[[Any], Any] = lambda data: data) -> Callable[[Any], Any]:
    """A function from a batch to `ReplaySample`s, which come from no table, so have constant info.

    Call this before tracing, since it may import Reverb. `arrange` gives the data its structure.
    """
    sample_class, info_class = sample_classes()

    def wrap(batch: Any) -> Any:
        size = tf.shape(tf.nest.flatten(batch)[0])[:1]
        constants = (tf.constant(*_CONSTANTS[name]) for name in info_class._fields)
        return sample_class(info_class(*(tf.fill(size, x) for x in constants)), arrange(batch))

    return wrap
