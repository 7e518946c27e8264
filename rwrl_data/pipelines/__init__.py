"""The tf.data graph."""
