"""Index to sample."""
