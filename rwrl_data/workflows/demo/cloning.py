"""Behaviour cloning with a small network: the demo's learner."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from rwrl_data.pipelines.tfdata.graph import traced
from rwrl_data.support.arrays import Array

_HIDDEN = (128, 128)
_PEAK_RATE = 3e-3


class ClonedPolicy:
    """A trained network, run in NumPy: one observation at a time, TensorFlow would be slower."""

    def __init__(self, mean: Array, std: Array, layers: list[tuple[Array, Array]]) -> None:
        self._mean, self._std, self._layers = mean, std, layers

    def __call__(self, observation: Array) -> Array:
        actions = _forward((observation[None] - self._mean) / self._std, self._layers, np.maximum)
        return np.clip(actions[0], -1, 1)


def clone(samples: Iterator[Any], steps: int, seed: int) -> tuple[ClonedPolicy, Array]:
    """Fits actions to flat observations from `tf_dataset`. Also returns each step's loss."""
    seen = [next(samples).data for _ in range(40)]
    observations = np.concatenate([batch.observation for batch in seen])
    mean, std = observations.mean(axis=0), observations.std(axis=0) + 1e-6
    rng, sizes = np.random.default_rng(seed), (len(mean), *_HIDDEN, seen[0].action.shape[1])
    layers = [
        (
            tf.Variable(rng.normal(0, rows**-0.5, (rows, columns)).astype(np.float32)),
            tf.Variable(tf.zeros(columns)),
        )
        for rows, columns in itertools.pairwise(sizes)
    ]
    weights = tf.nest.flatten(layers)
    # Adam by hand, since Keras's optimizers differ on each stack.
    moments = [(tf.Variable(tf.zeros_like(x)), tf.Variable(tf.zeros_like(x))) for x in weights]

    @traced
    def train(number: Any) -> Any:
        batch = next(samples).data
        with tf.GradientTape() as tape:
            predicted = _forward((batch.observation - mean) / std, layers, tf.maximum)
            loss = tf.reduce_mean(tf.square(predicted - batch.action))
        rate = _PEAK_RATE * (1 + tf.cos(math.pi * number / steps)) / 2
        rate *= tf.sqrt(1 - 0.999**number) / (1 - 0.9**number)
        for weight, gradient, (first, second) in zip(
            weights, tape.gradient(loss, weights), moments, strict=True
        ):
            first.assign(0.9 * first + 0.1 * gradient)
            second.assign(0.999 * second + 0.001 * tf.square(gradient))
            weight.assign_sub(rate * first / (tf.sqrt(second) + 1e-8))
        return loss

    step = tf.function(train, input_signature=[tf.TensorSpec([])])
    losses = np.array([step(np.float32(number + 1)).numpy() for number in range(steps)])
    return ClonedPolicy(mean, std, [(w.numpy(), b.numpy()) for w, b in layers]), losses


def _forward(values: Any, layers: list[tuple[Any, Any]], maximum: Any) -> Any:
    for weights, biases in layers[:-1]:
        values = maximum(values @ weights + biases, 0.0)
    return values @ layers[-1][0] + layers[-1][1]
