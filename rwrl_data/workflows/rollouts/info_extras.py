"""The extras that a recording takes from the environment, and one layout for all their episodes."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rwrl_data.core.presence import mask_path, stack_infos
from rwrl_data.environments.gym.from_gymnasium import FromGymnasium, latest_info
from rwrl_data.environments.objectives import latest_objectives
from rwrl_data.environments.safety import constraint_names
from rwrl_data.store.catalog import RawEpisode
from rwrl_data.store.layout import Leaf, as_names
from rwrl_data.support import nests
from rwrl_data.support.arrays import TEXT, Array, blank
from rwrl_data.support.errors import warn
from rwrl_data.support.nests import DELIMITER, Path

_SURVEYED_EPISODES = 10
_REMEDY = (
    "Record into a new folder with an example of each key's value, as in "
    "info={'success': False, 'distance': 0.0}. Any step may then lack it."
)


def own_keys(environment: Any) -> list[str]:
    """The extras that one of our environments records unasked."""
    has_objectives = latest_objectives(environment) is not None
    return ["cost"] * bool(constraint_names(environment)) + ["objectives"] * has_objectives


@dataclasses.dataclass(frozen=True)
class InfoExtras:
    """What `rd.record(info=)` asks for, and what the environment adds to that.

    Attributes:
        keys: those that the user named.
        own: `own_keys`, but for those that the folder's earlier shards lack.
        examples: the user's example for each key. None if episodes tell the shapes and dtypes.
    """

    keys: tuple[str, ...]
    own: tuple[str, ...]
    examples: Mapping[str, Any] | None

    @classmethod
    def of(cls, info: Any, environment: Any) -> "InfoExtras":
        if not isinstance(info, str | Sequence | Mapping | set | frozenset | None):
            raise TypeError(f"info must be keys, such as ('cost', 'success'), not {info!r}.")
        keys = as_names("info", info if isinstance(info, str) else list(info or ()))
        own = own_keys(environment)
        if not isinstance(environment, FromGymnasium) and (lacking := set(keys) - set(own)):
            raise ValueError(
                f"info= names {min(lacking)!r}, but a dm_env environment's steps have no info. "
                "Ours record 'cost' with safety_spec={'enable': True}, and 'objectives' with a "
                "multiobj_spec. For other values, have the policy return (action, extras)."
            )
        if "cost" in keys and "cost" not in own and hasattr(environment, "task"):
            warn(
                "Safety is off, so the cost is always 0 unless a wrapper sets it. Make the "
                "environment with safety_spec={'enable': True}."
            )
        return cls(keys, tuple(own), dict(info) if isinstance(info, Mapping) else None)

    def of_step(self, environment: Any) -> dict[str, Any]:
        """Copies of the latest step's values. None stands for a key that it lacks."""
        if not self.keys and not self.own:
            return {}
        info = latest_info(environment)
        values = {key: copy.deepcopy(_look_up(info, key)) for key in self.keys}
        return {**values, **{key: np.array(info[key], np.float32) for key in self.own}}

    def joined(self, steps: list[dict[str, Any]], others: dict[Path, Array]) -> dict[Path, Array]:
        """An episode's extras: those of its `steps`, and `others`, which the policy gave."""
        columns = _columns(steps) if any(steps) else {}
        for path in others:
            if key := self._key_of(path):
                raise ValueError(
                    f"info= names {key!r}, and the policy gives an extra {_name(path)!r} too. "
                    "Rename the policy's."
                )
            if path[1] in self.own:  # Such a policy was valid before environments had extras.
                warn(
                    f"The policy gives an extra {path[1]!r}, so the environment's is not recorded. "
                    "Rename the policy's to keep both."
                )
                columns.pop(path[:2], None)
        return {**columns, **others}

    def among(self, leaves: Sequence[Leaf]) -> list[Leaf]:
        """Those of a recording's leaves that belong to `keys`, masks included."""
        return [leaf for leaf in leaves if self._key_of(leaf.path)]

    def survey(self, episodes: Iterator[RawEpisode]) -> tuple[list[RawEpisode], list[Leaf]]:
        """Plays episodes until they tell the leaves of `keys`. Gives both."""
        if self.examples is not None or not self.keys:
            return [], _common_leaves([_columns([self.examples or {}]), {}])
        played, found, unseen = [], [], set(self.keys)
        for episode in episodes:
            played.append(episode)
            found.append({path: x for path, x in episode[0].items() if self._key_of(path)})
            unseen -= {key for key in unseen for path in found[-1] if _is_within(path, key)}
            if len(played) >= _SURVEYED_EPISODES and not unseen:
                break
        if played and unseen:
            raise ValueError(
                f"No step of the first shard has {min(unseen)!r} in its info. Check the spelling. "
                f"If it is rare, give an example of its value, as in info={{{min(unseen)!r}: 0.0}}."
            )
        return played, _common_leaves(found)

    def conformed(self, episode: RawEpisode, leaves: Sequence[Leaf]) -> RawEpisode:
        """The episode with exactly these leaves for `keys`: with their dtypes, and their masks."""
        columns, entry = episode
        given = {path: x for path, x in columns.items() if self._key_of(path)}
        result = {path: x for path, x in columns.items() if path not in given}
        paths = {leaf.path for leaf in leaves}
        masked = {mask_path(path): path for path in paths}
        for path in sorted(given.keys() - paths):
            what = f"lack {_name(masked[path])!r}" if path in masked else f"have {_name(path)!r}"
            raise ValueError(f"Some steps' infos {what}, unlike the first episodes'. {_REMEDY}")
        for leaf in leaves:
            shape = (entry.length, *leaf.shape)
            if leaf.path in given:
                result[leaf.path] = _cast(given[leaf.path], leaf)
            elif leaf.path in masked:
                result[leaf.path] = np.full(shape, masked[leaf.path] in given)
            elif mask_path(leaf.path) in paths:
                result[leaf.path] = np.full(shape, blank(leaf.dtype), leaf.dtype)
            else:
                raise ValueError(
                    f"An episode's infos lack {_name(leaf.path)!r}, unlike the first episodes'. "
                    + _REMEDY
                )
        return result, entry

    def _key_of(self, path: Path) -> str | None:
        """The one of `keys` that this leaf is, is a part of, or is the mask of."""
        for key in self.keys if path[0] == "extras" else ():
            if _is_within(path, key) or _name(path) == mask_path((key,))[0]:
                return key
        return None


def _name(path: Path) -> str:
    return nests.path_name(path[1:])


def _is_within(path: Path, key: str) -> bool:
    return f"{_name(path)}{DELIMITER}".startswith(f"{key}{DELIMITER}")


def _look_up(info: Mapping[str, Any], key: str) -> Any:
    if key in info:
        return info[key]
    outer, _, inner = key.partition(DELIMITER)
    return _look_up(info[outer], inner) if isinstance(info.get(outer), Mapping) else None


def _columns(steps: Sequence[Mapping[str, Any]]) -> dict[Path, Array]:
    def nested(step: Mapping[str, Any]) -> Any:
        parts = (nests.flatten(x, tuple(key.split(DELIMITER))) for key, x in step.items())
        leaves = {path: x for part in parts for path, x in part.items() if x is not None}
        return nests.unflatten(leaves.items())

    return nests.flatten(stack_infos(list(map(nested, steps))), ("extras",))


def _common_leaves(episodes: list[dict[Path, Array]]) -> list[Leaf]:
    """Leaves that hold every episode's columns, with a mask for each that some episode lacks."""
    paths = {path for columns in episodes for path in columns}
    masks, leaves = set(map(mask_path, paths)), {}
    for path in paths:
        arrays = [columns[path] for columns in episodes if path in columns]
        dtype = np.result_type(*{x.dtype for x in arrays})
        leaves[path] = Leaf(path, arrays[0].shape[1:], dtype, per_observation=False)
        if len(arrays) < len(episodes) and path not in masks:
            leaves[mask_path(path)] = Leaf(mask_path(path), (), np.dtype(bool), False)
    return [leaves[path] for path in sorted(leaves)]


def _cast(column: Array, leaf: Leaf) -> Array:
    if column.shape[1:] == leaf.shape and (column.dtype == TEXT) == (leaf.dtype == TEXT):
        with np.errstate(invalid="ignore"):
            cast = column.astype(leaf.dtype)
        if leaf.dtype.kind == "f" or np.array_equal(cast, column):
            return cast
    found = Leaf(leaf.path, column.shape[1:], column.dtype, per_observation=False)
    raise ValueError(
        f"An episode's infos have {_name(leaf.path)!r} as {found.describe()}, which the "
        f"recording's {leaf.describe()} can't hold. {_REMEDY}"
    )
