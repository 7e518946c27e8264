"""TFRecord files of `tf.train.Example`s, and the names of their shards."""
