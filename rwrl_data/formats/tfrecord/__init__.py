"""TFRecord shards of `tf.train.Example`s, on which several formats rest."""
