"""One episode, and the time alignment that everything else refers to."""

import copy
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from rwrl_data.core.objectives import (
    RewardWeights,
    checked_reward_weights,
    is_vector_reward,
    vector_reward_advice,
    with_weighted_reward,
)
from rwrl_data.files.frames.frames import Frames
from rwrl_data.store.catalog import Ending, Entry, RawEpisode
from rwrl_data.store.layout import DISCOUNT, FIELDS, REWARD, Layout, Leaf
from rwrl_data.support import nests
from rwrl_data.support.arguments import flag, whole_number
from rwrl_data.support.arrays import TEXT, Array, as_array
from rwrl_data.support.errors import counted, unknown_name, warn
from rwrl_data.support.memory import check_pixels_fit
from rwrl_data.support.nests import Nest, Path


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Episode:
    """T steps of one episode.

    `action[t]` is taken at `observation[t]`, earns `reward[t]` and leads to `observation[t + 1]`.
    A *nest* is an array, or dicts of arrays to any depth. `len(episode)` is T.
    `episode[2:10]` has the steps 2 to 9 and their observations. It shares the arrays. If it
    stops before the end, it is unfinished, or terminated where its last discount is 0.

    Args:
        observation: a nest of [T + 1, ...], or of [T, ...] without `has_final_observation`.
        action: a nest of [T, ...].
        reward: [T], kept as float32. [T, 1] is accepted, and with `reward_weights` [T, K].
        discount: [T] or [T, 1]. It is 1 on an ordinary step, and 0 on one that terminates.
        extras: a dict of further fields, each of T rows, or of T + 1 if aligned with observations.
        info: facts about the whole episode: JSON's types and arrays. They are copied.
        ending: by default terminated if the last discount is 0, and otherwise truncated.
        first_step: the number of the first step, above 0 if the beginning is missing.
        has_final_observation: False for a source that lacks the observation after the last step.
        reward_weights: K numbers. A vector reward becomes the extra `objectives`, and the reward
            is that extra's weighted sum. The weights aren't kept.

    Raises:
        TypeError: a value holds neither booleans, real numbers nor text.
        ValueError: a field has the wrong number of rows, or `ending` contradicts the last discount.

    Example:
        >>> rd.Episode({"x": [0.0, 0.5, 1.0]}, action=[1, 1], reward=[0, 3], discount=[1, 0])
        Episode(2 steps, terminated, return 3)
    """

    observation: Nest
    action: Nest
    reward: Array
    discount: Array
    _: dataclasses.KW_ONLY
    extras: Mapping[str, Nest] = dataclasses.field(default_factory=dict)
    info: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    ending: Ending | str | None = None
    first_step: int = 0
    has_final_observation: bool = True
    reward_weights: RewardWeights | None = None

    def __post_init__(self) -> None:
        for name in ("extras", "info"):
            if not isinstance(getattr(self, name), Mapping):
                raise TypeError(f"{name} must be a dict, not {type(getattr(self, name)).__name__}.")
        # Only readers pass `Frames`, and `episode_of` decodes them before a user gets the episode.
        leaves: dict[Path, Any] = {
            path: x if isinstance(x, Frames) else as_array(x, nests.path_name(path))
            for path, x in self.leaves().items()
        }
        if DISCOUNT in leaves and leaves[DISCOUNT].dtype == bool:
            warn_of_boolean_discount()
        if weights := checked_reward_weights(vars(self).pop("reward_weights", None)):
            leaves = with_weighted_reward(leaves, weights)
        leaves[REWARD] = self._checked_rewards(leaves.get(REWARD))
        leaves[DISCOUNT] = _scalar_per_step(leaves.get(DISCOUNT), "discount")
        fields = {"extras": {}, **nests.unflatten(leaves.items())}
        for name in FIELDS:
            if name not in fields:
                raise ValueError(f"{name!r} is an empty dict; it needs at least one array.")
        fields.update(
            info=copy_info(self.info),
            ending=_ending(self.ending, float(leaves[DISCOUNT][-1])),
            first_step=whole_number("first_step", self.first_step, minimum=0),
            has_final_observation=flag("has_final_observation", self.has_final_observation),
        )
        for name, value in fields.items():
            object.__setattr__(self, name, value)
        for path, array in leaves.items():
            self._check_rows(path, array)

    def __len__(self) -> int:
        """T, the number of steps."""
        return len(self.reward)

    __iter__ = None  # Without this, Python would try to iterate by `__getitem__`.

    def __getitem__(self, steps: slice) -> "Episode":
        if not isinstance(steps, slice):
            raise TypeError(
                f"An episode takes a slice of steps, such as [2:10], not {steps!r}. For one value, "
                "index a field: episode.reward[t]."
            )
        start, stop, stride = steps.indices(len(self))
        if stride != 1 or start >= stop:
            raise ValueError(
                f"An episode is one or more consecutive steps, which {steps} of "
                f"{counted(len(self), 'step')} doesn't give."
            )
        leaves = {
            path: rows[start : stop + (path[0] == "observation" or len(rows) > len(self))]
            for path, rows in self.leaves().items()
        }
        _, entry = raw_episode(self)
        if stop < len(self):
            ending = Ending.UNFINISHED if self.discount[stop - 1] else Ending.TERMINATED
            entry = entry._replace(ending=ending, has_final_observation=True)
        return episode_of((leaves, entry._replace(first_step=self.first_step + start)))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        """One object. NumPy would take it for a sequence, and `rng.choice(list)` would fail."""
        return np.fromiter([self], object).reshape(())

    def __repr__(self) -> str:
        return f"Episode({counted(len(self), 'step')}, {self.ending}, return {self.reward.sum():g})"

    @property
    def complete(self) -> bool:
        """Whether it has both its beginning and its end."""
        return self.first_step == 0 and self.ending != Ending.UNFINISHED

    def leaves(self) -> dict[Path, Array]:
        """Every per-step array.

        Returns:
            A dict from each array's path, such as ("observation", "x"), to the array.

        Example:
            >>> list(rd.Episode([0.0, 1.0], [0], [1], [1]).leaves())
            [('action',), ('discount',), ('observation',), ('reward',)]
        """
        return nests.flatten({name: getattr(self, name) for name in FIELDS})

    def layout(self) -> Layout:
        """The leaves of one step. Episodes that go into one `Episodes` must agree in it.

        Returns:
            An object whose `leaves` each have a `name`, a `shape` and a `dtype`.

        Example:
            >>> rd.Episode(np.zeros((2, 3)), [0], [1], [1]).layout().leaves[0].shape
            (3,)
        """
        leaves: dict[Path, Any] = self.leaves()
        described = (
            (path, x.shape[1:], x.dtype, path[0] == "observation" or len(x) > len(self))
            for path, x in leaves.items()
        )
        codecs = ((path, x.track.codec) for path, x in leaves.items() if isinstance(x, Frames))
        return _layout_of(tuple(described), tuple(codecs))

    def _checked_rewards(self, rewards: Array | None) -> Array:
        if rewards is not None and is_vector_reward(rewards.shape):
            raise ValueError(
                f"'reward' must have the shape [T] or [T, 1], not {list(rewards.shape)}, unless "
                f"rd.Episode is given weights. {vector_reward_advice(rewards.shape[1])}"
            )
        return _scalar_per_step(rewards, "reward")

    def _check_rows(self, path: Path, array: Array) -> None:
        steps, observations = len(self), len(self) + self.has_final_observation
        by_field = {"observation": [observations], "extras": sorted({steps, observations})}
        allowed = by_field.get(path[0], [steps])
        if array.ndim and len(array) in allowed:
            return
        found = f"has {counted(len(array), 'row')}" if array.ndim else "is a single value"
        hint = ""
        if path[0] == "observation" and array.shape[:1] == (steps,):
            hint = " If the final observation is unknown, pass has_final_observation=False."
        raise ValueError(
            f"{nests.path_name(path)!r} {found}, but an episode with {counted(steps, 'reward')} "
            f"needs {' or '.join(f'{rows:,}' for rows in allowed)}.{hint}"
        )


class StoredEpisode(Episode):
    """As a format holds it: its rewards may be vectors, which are weighted before users see it."""

    def _checked_rewards(self, rewards: Array | None) -> Array:
        if rewards is not None and rewards.dtype != TEXT and is_vector_reward(rewards.shape):
            return rewards.astype(np.float32, copy=False)
        return _scalar_per_step(rewards, "reward")


@functools.lru_cache(maxsize=16)  # Each of a dataset's episodes asks for the same.
def _layout_of(leaves: tuple[Any, ...], codecs: tuple[tuple[Path, str], ...]) -> Layout:
    return Layout((Leaf(*described) for described in leaves), dict(codecs))


def warn_of_boolean_discount() -> None:
    warn(
        "The discount is boolean, which looks like `done`. A discount is the opposite: 1 on an "
        "ordinary step, and 0 on one that terminates. Pass 1.0 - terminated, or floats."
    )


def raw_episode(episode: Episode) -> RawEpisode:
    """The episode in the form that stores and writers take."""
    facts = Ending(episode.ending), episode.first_step, episode.has_final_observation
    return episode.leaves(), Entry(len(episode), *facts, copy_info(episode.info))


def episode_of(raw: RawEpisode) -> Episode:
    """The inverse of `raw_episode`, with its frames decoded."""
    leaves, entry = raw
    return encoded_episode_of(({path: decoded(x) for path, x in leaves.items()}, entry))


def decoded(values: Array | Frames) -> Array:
    if isinstance(values, Frames):
        remedy = "Read it with a smaller image_size= or fewer keys=, or through a view."
        check_pixels_fit(values.decoded_bytes, values.place, remedy)
    return np.asarray(values)


def encoded_episode_of(raw: RawEpisode, **replaced: Nest) -> Episode:
    """An episode that may hold `Frames`, and so is not for users; perhaps with other fields."""
    leaves, entry = raw
    return Episode(
        **{**nests.unflatten(leaves.items()), **replaced},
        info=entry.info,
        ending=entry.ending,
        first_step=entry.first_step,
        has_final_observation=entry.has_final_observation,
    )


def copy_info(info: Mapping[str, Any]) -> dict[str, Any]:
    """A copy that stays as it is when the caller writes to their arrays, lists and dicts again."""
    return {key: _copied(value) for key, value in info.items()}


def _copied(value: Any) -> Any:
    if type(value) is dict:
        return copy_info(value)
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    if isinstance(value, np.ndarray | Mapping | list | tuple | set | bytearray):
        return copy.deepcopy(value)
    return value  # Other objects are no data: they can't be saved, and may not bear copying.


def _scalar_per_step(array: Array | None, name: str) -> Array:
    if array is None or array.dtype == TEXT:
        raise TypeError(f"{name!r} must be an array of numbers.")
    if array.ndim == 0 or array.shape[1:] not in ((), (1,)):
        raise ValueError(f"{name!r} must have the shape [T] or [T, 1], not {list(array.shape)}.")
    if len(array) == 0:
        raise ValueError(f"{name!r} is empty; an episode has at least one step.")
    return array.reshape(-1).astype(np.float32, copy=False)


def _ending(stated: str | None, last_discount: float) -> Ending:
    if stated is None:
        return Ending.TERMINATED if last_discount == 0 else Ending.TRUNCATED
    if stated not in list(Ending):
        raise unknown_name("ending", stated, Ending)
    if (stated == Ending.TERMINATED) != (last_discount == 0):
        raise ValueError(
            f"The episode is said to be {stated}, but its last discount is {last_discount:g}. "
            "An episode is terminated exactly if that is 0."
        )
    return Ending(stated)
