"""D4RL's flat arrays."""
