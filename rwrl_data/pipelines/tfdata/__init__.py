"""Samples as a pure tf.data graph."""
