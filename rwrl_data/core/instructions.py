"""Where datasets keep the words that say what an episode's task is."""

import numpy as np

from rwrl_data.store.catalog import RawEpisode
from rwrl_data.support.arrays import TEXT, Array

_NAMES = ("task", "language_instruction", "natural_language_instruction", "instruction", "prompt")


def instructions_of(episode: RawEpisode) -> Array:
    """Each step's instruction, from a leaf or the episode's info. Empty text if there is none."""
    leaves, entry = episode
    for name in _NAMES:
        for path, values in leaves.items():
            is_text = path[-1] == name and values.dtype == TEXT and values.shape[1:] in ((), (1,))
            if is_text and any(values.flat):
                return values[: entry.length].reshape(-1)
    texts = (np.array(entry.info.get(name, ()), object).ravel() for name in (*_NAMES, "tasks"))
    text = next((str(x[0]) for x in texts if len(x) and isinstance(x[0], str)), "")
    return np.full(entry.length, text, TEXT)
