"""Reverb, which is optional, and works only beside the TensorFlow that it was built for."""

import functools
from typing import Any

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
