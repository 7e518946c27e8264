"""A seeded split of episodes into a training and a validation set."""

import numpy as np

from rwrl_data.core.arguments import fraction, seed_or_drawn
from rwrl_data.core.arrays import Array
from rwrl_data.core.errors import counted


def validation_mask(size: int, validation: float, seed: int | None) -> Array:
    """Marks that share of `size` episodes. A side is empty only if the share is 0 or 1."""
    share = fraction("validation", validation)
    count = round(share * size)
    if 0 < share < 1:
        if size < 2:
            raise ValueError(f"Can't split {counted(size, 'episode')}: each side needs one.")
        count = min(max(count, 1), size - 1)
    mask: Array = np.random.default_rng(seed_or_drawn(seed)).permutation(size) < count
    return mask
