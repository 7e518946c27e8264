"""One spec for all episodes, though Minari stores each with the keys and dtypes that it had."""

import collections
import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from rwrl_data.core.presence import mask_path
from rwrl_data.formats.minari.spaces import item_name
from rwrl_data.formats.minari.storage import ACTIONS, INFOS, OBSERVATIONS, SCALARS, Column
from rwrl_data.support import limits
from rwrl_data.support.arrays import TEXT
from rwrl_data.support.errors import DataError, counted
from rwrl_data.support.nests import Path

_TUPLE_ITEM = re.compile(r"_index_(\d{1,9})")


@dataclasses.dataclass
class Seen:
    """What the episodes hold under one path.

    Attributes:
        forms: each shape of a row, with how many more rows than steps there were.
        whole: the number of episodes in which every row has a value.
    """

    dtypes: set[np.dtype[Any] | None] = dataclasses.field(default_factory=set)
    forms: set[tuple[tuple[int, ...], int | None]] = dataclasses.field(default_factory=set)
    whole: int = 0

    @property
    def dtype(self) -> np.dtype[Any] | None:
        """A dtype that holds every episode's values, or None."""
        dtypes = [dtype for dtype in self.dtypes if dtype is not None]
        if len(dtypes) < len(self.dtypes) or (TEXT in dtypes and len(dtypes) > 1):
            return None
        return np.result_type(*dtypes)

    @property
    def is_single(self) -> bool:
        return self.forms == {((), None)}

    @property
    def has_rows(self) -> bool:
        """Whether it is one array with a row for each step, or for each observation."""
        return self.dtype is not None and [more for _, more in self.forms] in ([0], [1])


class Survey:
    def __init__(self) -> None:
        self.seen: dict[Path, Seen] = collections.defaultdict(Seen)
        self.steps: dict[int, int] = {}  # Of each sound episode that has any.
        self.claimed_bytes = 0

    def include(self, number: int, columns: Mapping[Path, Column]) -> None:
        if not (steps := count_steps(columns)):
            return
        self.steps[number] = steps
        for path, column in columns.items():
            self.claimed_bytes += column.claimed_bytes
            seen = self.seen[path]
            seen.dtypes.add(column.dtype)
            if len(seen.forms) < 2:  # A second one settles it.
                seen.forms.add(
                    (column.shape[1:], column.shape[0] - steps if column.shape else None)
                )
            seen.whole += column.present is None
        limits.FEATURES.check(len(self.seen), "the dataset")

    def info_paths(self) -> dict[Path, Path]:
        """Each info's path, by its stored path. Keys that Minari doesn't define count as infos."""
        stored = [path for path in self.seen if path[0] not in (OBSERVATIONS, ACTIONS, *SCALARS)]
        children = collections.defaultdict(set)
        for path in stored:
            for depth in range(len(path)):
                children[path[:depth]].add(path[depth])
        paths = {}
        for path in stored:
            named = [_name(key, children[path[:depth]]) for depth, key in enumerate(path)]
            if path[0] == INFOS and path[1:]:
                del named[0]
            else:
                while named[0] in children[(INFOS,)]:
                    named[0] += "_"
            paths[path] = (INFOS, *named)
        return paths

    def is_masked(self, stored: Path) -> bool:
        return self.seen[stored].whole < len(self.steps)

    def extras(self, paths: Mapping[Path, Path]) -> set[Path]:
        """The stored paths of those infos that can be leaves. `paths` gives their names."""
        names = set(paths.values())
        dicts = {path[:depth] for path in names for depth in range(len(path))}
        taken = names | dicts
        return {
            stored
            for stored, path in paths.items()
            if self.seen[stored].has_rows
            and path not in dicts
            and not (self.is_masked(stored) and mask_path(path) in taken)
        }


def count_steps(columns: Mapping[Path, Column]) -> int:
    """The episode's number of steps. Raises if an array other than an info disagrees."""
    for key in SCALARS:
        if (key,) not in columns:
            raise DataError(f"{key!r} is missing.")
    steps = next(iter(columns[("rewards",)].shape), 0)
    for path, column in columns.items():
        if path[0] in (OBSERVATIONS, ACTIONS, *SCALARS):
            rows, needed = next(iter(column.shape), 0), steps + (path[0] == OBSERVATIONS)
            if rows != needed and (steps or rows > 1):
                raise DataError(
                    f"{'/'.join(path)!r} has {counted(rows, 'row')}, but an episode with "
                    f"{counted(steps, 'reward')} needs {needed:,}."
                )
            if column.present is not None:
                raise DataError(f"{'/'.join(path)!r} is null in row {column.present.argmin()}.")
    return steps


def _name(key: str, siblings: Collection[str]) -> str:
    match = _TUPLE_ITEM.fullmatch(key)
    if match and all(f"_index_{number}" in siblings for number in range(len(siblings))):
        return item_name(int(match[1]), len(siblings))
    return key
