"""Which episode each environment's next step belongs to. The buffer and the collector share it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rwrl_data.replay.step_fields import Values, flags, next_path
from rwrl_data.replay.vector_steps import DISABLED, NEXT_STEP, autoreset_mode
from rwrl_data.store.catalog import TERMINATED, TRUNCATED, UNFINISHED
from rwrl_data.store.layout import REWARD
from rwrl_data.support.arguments import optional_whole_number
from rwrl_data.support.arrays import Array, rows_differ
from rwrl_data.support.errors import warn


class Steps(NamedTuple):
    """One checked step of some environments. All but `resets` have a row for each of `envs`."""

    envs: Array
    values: Values
    endings: Array | None  # As int8. None if every episode goes on.
    resets: Array | None  # A mask of all environments: those that now reset. None if none does.
    infos: Sequence[Mapping[str, Any]] = ()
    episode_infos: Sequence[dict[str, Any]] = ()

    def by_time(self, length: int, width: int) -> Iterator["Steps"]:
        """The steps of a rollout, whose `envs` are time·width + environment."""
        bounds = self.envs.searchsorted(np.arange(length + 1) * width).tolist()
        for time in range(length):
            rows, first = slice(bounds[time], bounds[time + 1]), time * width
            yield Steps(
                self.envs[rows] - first,
                {path: x[rows] for path, x in self.values.items()},
                None if self.endings is None else self.endings[rows],
                _resets_from(self.resets, first, width),
                self.infos[rows],
                self.episode_infos[rows],
            )


class EpisodeTracker:
    """Tracks each environment's open episode. Call `open_episodes`, store the steps, `commit`.

    Attributes:
        width: the number of environments.
        is_open: a mask of the environments whose latest episode may go on.
        resetting: a mask of the environments whose next row is a reset, and no step; or None.
    """

    def __init__(self, num_envs: int | None, autoreset: Any) -> None:
        num_envs = getattr(autoreset, "num_envs", None) if num_envs is None else num_envs
        self.num_envs = optional_whole_number("num_envs", num_envs)
        self.autoreset, self.width = autoreset_mode(autoreset), self.num_envs or 1
        self.is_open = np.zeros(self.width, bool)
        self.resetting: Array | None = None
        self.has_stepped = False
        self._watch = _ResetWatch() if self.num_envs and self.autoreset == DISABLED else None

    def open_episodes(self, envs: Array, latest: Values, given: Values) -> tuple[Array, Array]:
        """Compares where each environment's latest step led with where its new one starts.

        Returns two masks of `envs`: the step begins a new episode; and it goes on with another
        policy state. An observation has room for one state, so that episode is cut in two.
        """
        begins, is_cut = ~self.is_open[envs], np.zeros(len(envs), bool)
        for path, rows in latest.items():
            mask = begins if path[0] == "observation" else is_cut
            mask |= rows_differ(rows, given[path])
        self.is_open[envs] = True
        return begins, is_cut & ~begins

    def commit(self, steps: Steps) -> None:
        self.has_stepped = True
        if steps.endings is not None:
            self.is_open[steps.envs] = steps.endings == UNFINISHED
        if self.autoreset == NEXT_STEP:
            self.resetting = None if steps.resets is None else steps.resets.copy()
        elif self._watch and self._watch.is_done_after(steps):
            self._watch = None

    def commit_rollout(self, steps: Steps, length: int) -> None:
        """`commit` for each step, but for `is_open`, which the rollout's writer has kept true."""
        self.has_stepped = True
        if self.autoreset == NEXT_STEP:
            self.resetting = _resets_from(steps.resets, (length - 1) * self.width, self.width)
        elif self._watch and self._watch.is_concerned_with(steps):
            is_done = any(map(self._watch.is_done_after, steps.by_time(length, self.width)))
            self._watch = None if is_done else self._watch

    def reset(self, mask: Any) -> None:
        """The user has reset these environments."""
        mask = flags(mask, "mask", self.width)
        self.is_open[mask] = False
        if self.resetting is not None:
            still = self.resetting & ~mask
            self.resetting = still if still.any() else None


class _ResetWatch:
    """Warns if a vector environment seems to reset itself, though `autoreset` says it doesn't.

    After a true reset, the next step starts somewhere else than the last one led. The watch ends
    once it has seen that after a truncation, or has warned.
    """

    def __init__(self) -> None:
        self._ended: dict[int, tuple[int, list[Array]]] = {}  # By environment: ending, final.
        self._watched = [TERMINATED, TRUNCATED]
        self._truncations_that_went_on = 0

    def is_concerned_with(self, steps: Steps) -> bool:
        endings = b"" if steps.endings is None else steps.endings.tobytes()
        return bool(self._ended) or any(ending in endings for ending in self._watched)

    def is_done_after(self, steps: Steps) -> bool:
        envs, values, endings = steps[:3]
        for row, env in enumerate(envs.tolist() if self._ended else ()):
            if env in self._ended and self._is_conclusive(*self._ended.pop(env), values, row):
                return True
        for row, ending in enumerate(() if endings is None else endings.tolist()):
            if ending in self._watched:
                self._ended[envs.item(row)] = ending, _observations(values, row)[1]
        return False

    def _is_conclusive(self, ending: int, final: list[Array], values: Values, row: int) -> bool:
        """Looks at the first step after an ending."""
        start, stop = _observations(values, row)
        self._watched = [TRUNCATED]  # The next observation of a terminated step is never used.
        if not _same(start, final) or _same(stop, final):
            return ending == TRUNCATED
        self._truncations_that_went_on += ending == TRUNCATED
        if values[REWARD][row] and self._truncations_that_went_on < 2:  # One may be chance.
            return False
        warn(
            "A step starts at the final observation of an episode. Either that step is a vector "
            "environment's reset, or that observation was the reset's, and is stored as a true "
            "one. Pass autoreset=envs and info=; or, if the info has no final observation, as in "
            "Isaac Lab, autoreset='same_step_without_final'."
        )
        return True


def _resets_from(resets: Array | None, first: int, width: int) -> Array | None:
    """One step's part of a rollout's `resets`."""
    mask = None if resets is None else resets[first : first + width].copy()
    return mask if mask is not None and np.count_nonzero(mask) else None


def _observations(values: Values, row: int) -> tuple[list[Array], list[Array]]:
    """Copies of the leaves of a step's observation, and of its next observation."""
    paths = [path for path in values if path[0] == "observation"]
    return [values[x][[row]] for x in paths], [values[next_path(x)][[row]] for x in paths]


def _same(first: list[Array], second: list[Array]) -> bool:
    return all(map(np.array_equal, first, second))
