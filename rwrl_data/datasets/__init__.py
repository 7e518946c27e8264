"""From a path to episodes and back, whatever the format."""
