"""Stateless randomness, so that an order rests on the seed alone and survives a checkpoint."""

import numpy as np
import tensorflow as tf

from rwrl_data.loading.order import Order
from rwrl_data.store.backend import Tensor


def units(order: Order, per_epoch: int) -> tf.data.Dataset:
    """Numbers for the units of work of all epochs: the one source of a pipeline."""
    return tf.data.Dataset.range(2**62 if order.epochs is None else order.epochs * per_epoch)


def root_seed(order: Order) -> Tensor:
    words = order.entropy().generate_state(2)
    return tf.constant(words.astype(np.int64))


def derive(seed: Tensor, number: Tensor) -> Tensor:
    """An unrelated seed for each number."""
    return tf.random.stateless_uniform([2], [seed[0], seed[1] + number], 0, 2**62, tf.int64)


def permutation(size: Tensor, seed: Tensor) -> Tensor:
    if hasattr(tf.raw_ops, "StatelessShuffle"):  # Six times as fast, but not in TensorFlow 2.8.
        return tf.random.experimental.stateless_shuffle(tf.range(size), seed, alg="philox")
    return tf.argsort(tf.random.stateless_uniform([size], seed, 0, 2**31 - 1, tf.int32))
