"""Noticing that a vector environment resets itself, though `autoreset` says that it doesn't."""

from collections.abc import Iterable

import numpy as np

from rwrl_data.replay.step_fields import Values, next_path
from rwrl_data.store.layout import REWARD, Leaf
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import warn


class ResetWatch:
    """Gymnasium's reset passes for a step from the final observation to another, with reward 0.

    It looks at the first step that follows an episode's end, and then it `is_done`.
    """

    def __init__(self, leaves: Iterable[Leaf]) -> None:
        self.is_done = False
        self._paths = [leaf.path for leaf in leaves if leaf.path[0] == "observation"]
        self._ended: tuple[int, list[Array]] | None = None  # An environment; where it stands.

    def see(self, envs: Array, values: Values, resets: Array | None) -> None:
        if self._ended is None:
            if resets is not None and len(rows := np.flatnonzero(resets[envs])):
                final = [values[next_path(path)][rows[:1]] for path in self._paths]
                self._ended = int(envs[rows[0]]), final
        elif len(row := np.flatnonzero(envs == self._ended[0])):
            self.is_done, final = True, self._ended[1]
            starts = [values[path][row] for path in self._paths]
            stops = [values[next_path(path)][row] for path in self._paths]
            if not values[REWARD][row].any() and _same(starts, final) and not _same(stops, final):
                warn(
                    "A step starts at the final observation of an episode, with the reward 0. If "
                    "that is a vector environment's reset, it is being stored as a step. Pass "
                    'autoreset=envs.metadata["autoreset_mode"].'
                )


def _same(first: list[Array], second: list[Array]) -> bool:
    return all(map(np.array_equal, first, second))
