"""The Real-World RL tasks and challenges, as `dm_env` environments on dm_control."""
