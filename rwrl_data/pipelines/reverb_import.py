"""Reverb, which is optional, and look-alikes of its `ReplaySample` for where it doesn't load."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf


@functools.cache
def _attempt() -> Any:
    try:
        import reverb

        reverb.TrajectoryDataset  # noqa: B018  (PyPI's package 'reverb' is unrelated.)
    # A build for another TensorFlow fails in many ways, none of which may harm the rest.
    except Exception as error:
        return error
    return reverb


def reverb_if_working() -> Any:
    """The module, or None."""
    return None if isinstance(_attempt(), Exception) else _attempt()


def require_reverb() -> Any:
    if isinstance(error := _attempt(), Exception):
        raise ImportError(
            f"This needs Reverb, which doesn't load beside TensorFlow {tf.__version__} "
            f"({type(error).__name__}: {str(error)[:200]}). In a new Python 3.11 environment run "
            '`pip install ".[reverb]"` in rwrl_data\'s folder; it brings Reverb 0.14 and '
            'TensorFlow 2.15. For Acme, use Python 3.10 and ".[acme]".'
        ) from error
    return _attempt()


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
