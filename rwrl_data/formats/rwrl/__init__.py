"""RWRL shards: the published ones, and ours with their manifest."""
