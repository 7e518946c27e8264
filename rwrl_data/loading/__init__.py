"""Order and iteration."""
