"""Each step as one row of numbers: observation, action, reward and reward-to-go."""

from typing import NamedTuple

from rwrl_data.core.episodes import Episodes, episode_store
from rwrl_data.store.gather import Gather, Output
from rwrl_data.store.layout import DISCOUNT, REWARD, REWARD_LEAF, Names, select
from rwrl_data.support.arguments import fraction
from rwrl_data.support.arrays import TEXT, Array, ranges


class TokenColumns(NamedTuple):
    """Where each field is in a row."""

    observation: slice
    action: slice
    reward: slice
    reward_to_go: slice


def join(episodes: Episodes, *, gamma: float = 0.99, keys: Names | None = None) -> Array:
    """Each step as one row of numbers, for a Trajectory Transformer.

    Args:
        episodes: whose observations and actions hold no text.
        gamma: γ of the reward-to-go, r[t+1] + γ·r[t+2] + …, which is 0 at an episode's last step.
        keys: the observation's leaves to keep; ':' separates levels. By default all.

    Returns:
        Float32 [steps, columns]: the flat observation, the flat action, reward and reward-to-go.

    Raises:
        ValueError: a leaf is text.

    Example:
        >>> rd.join(rd.Episodes.example(), gamma=1)[1].tolist()
        [1.0, 1.0, 2.0, 12.0]
    """
    steps = StepRows(episodes, gamma, keys)
    return steps.read(0, len(steps))


class StepRows:
    """The rows of `join`, made a few at a time."""

    def __init__(self, episodes: Episodes, gamma: float, keys: Names | None) -> None:
        store, self.gamma = episode_store(episodes), fraction("gamma", gamma)
        self.observation = select(episodes.layout.under("observation"), keys, flat=True)
        self.store = store.decoded(self.observation)
        self._action = episodes.layout.under("action")
        for leaf in self._action:
            if leaf.dtype == TEXT:
                raise ValueError(f"{leaf.name!r} is text, which can't be in a row of numbers.")
        action = sum(leaf.width for leaf in self.observation)
        reward = action + sum(leaf.width for leaf in self._action)
        self.width = reward + 2
        self.columns = TokenColumns(
            *map(slice, (0, action, reward, reward + 1), (action, reward, reward + 1, reward + 2))
        )
        layout, index = self.store.layout, self.store.index
        # The discount lies next to the reward, so it holds the last column's place at no cost.
        leaves = [
            *self.observation,
            *self._action,
            *layout.under(*REWARD),
            *layout.under(*DISCOUNT),
        ]
        self._gather = Gather([Output.flat(layout, leaves, 0)], layout.dtypes)
        self._rows = ranges(index.first_rows, index.lengths)

    def __len__(self) -> int:
        return len(self._rows)

    def read(self, start: int, stop: int) -> Array:
        """The rows of these steps, which are numbered through all episodes."""
        store = self.store
        [rows] = store.backend.gather(self._gather, store.slabs, (self._rows[start:stop],))
        # The sum of a step's later rewards is the next step's return, or 0 at an episode's end.
        returns, ends = store.sums_by_step(REWARD_LEAF, self.gamma)
        later = returns[start + 1 : stop + 1, 0]
        rows[: len(later), -1] = later
        rows[ends[slice(*ends.searchsorted([start, stop], side="right"))] - 1 - start, -1] = 0
        return rows
