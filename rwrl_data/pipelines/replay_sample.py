"""`ReplaySample` and `SampleInfo`: Reverb's own where it works, and otherwise look-alikes."""

import functools
from typing import Any, NamedTuple

import tensorflow as tf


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


@functools.cache
def sample_classes() -> tuple[Any, Any]:
    """The classes (ReplaySample, SampleInfo)."""
    try:
        import reverb

        return reverb.ReplaySample, reverb.SampleInfo
    # Reverb is absent, or is PyPI's unrelated 'reverb', or was built for another TensorFlow.
    except (ImportError, AttributeError, SyntaxError, tf.errors.OpError):
        return ReplaySample, SampleInfo


def replay_sample(data: Any, size: Any) -> Any:
    """`size` samples that come from no table, and so have a constant info."""
    sample_class, info_class = sample_classes()
    constants = (tf.constant(*_CONSTANTS[name]) for name in info_class._fields)
    return sample_class(info_class(*(tf.fill([size], value) for value in constants)), data)
