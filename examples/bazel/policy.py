"""The policy that the dataset is recorded with."""


def push_back(observation):
    """Pushes the cart against its own motion."""
    return [-0.5 if observation["velocity"][0] > 0 else 0.5]
