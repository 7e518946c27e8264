"""What is known of each episode apart from its rows."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from rwrl_data.files.frames.frames import Frames
from rwrl_data.support.arrays import Array, offsets, read_only
from rwrl_data.support.nests import Path

Item = TypeVar("Item")


class Ending(str, enum.Enum):
    """How an episode ends. Each member equals its name in lower case.

    Example:
        >>> rd.Episode([0.0, 1.0], [0], [1], discount=[0]).ending == "terminated"
        True
    """

    TERMINATED = "terminated"  # The last discount is 0.
    TRUNCATED = "truncated"  # A time limit: the learner still bootstraps.
    UNFINISHED = "unfinished"  # Collection stopped.

    def __str__(self) -> str:
        return self.value


ENDINGS = tuple(Ending)
TERMINATED, TRUNCATED, UNFINISHED = range(len(ENDINGS))


class Entry(NamedTuple):
    """One episode's line in a catalog."""

    length: int
    ending: Ending
    first_step: int = 0
    has_final_observation: bool = True
    info: Mapping[str, Any] = {}

    @property
    def num_transitions(self) -> int:
        return self.length - (not self.has_final_observation and self.ending != Ending.TERMINATED)


# An episode as files and stores hand it on: its arrays by their paths, unchecked, and its entry.
# For a leaf that the layout has as encoded, there are `Frames` in place of an array.
RawEpisode: TypeAlias = tuple[Mapping[Path, Any], Entry]


class LazyColumn(Sequence[Item]):
    """`make(number)` for each of `numbers`, made when first used and then kept."""

    def __init__(
        self, make: Callable[[int], Item], numbers: Array, made: dict[int, Item] | None = None
    ) -> None:
        self._make, self._numbers, self._made = make, numbers, {} if made is None else made

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, key: Any) -> Any:
        """A slice or an array of indices gives another column, which shares the items."""
        if isinstance(key, slice | np.ndarray):
            return LazyColumn(self._make, self._numbers[key], self._made)
        if (number := self._numbers.item(key)) in self._made:
            return self._made[number]
        return self._made.setdefault(number, self._make(number))  # Threads get the same one.

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (list(self),)


def _taken(column: Sequence[Item], indices: Array) -> Sequence[Item]:
    return column[indices] if isinstance(column, LazyColumn) else tuple(column[x] for x in indices)


@dataclasses.dataclass(frozen=True, eq=False)
class Catalog:
    """Entries as columns. `endings` index ENDINGS. `frames` has a column for each encoded leaf."""

    lengths: Array
    endings: Array
    first_steps: Array
    has_final_observation: Array
    info: Sequence[Mapping[str, Any]]
    frames: Mapping[Path, Sequence[Frames]] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("lengths", "first_steps"):  # Users get these.
            object.__setattr__(self, name, read_only(getattr(self, name)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Catalog, tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    @classmethod
    def of(
        cls, entries: Iterable[Entry], frames: Mapping[Path, Sequence[Frames]] = {}
    ) -> "Catalog":
        listed = list(entries)
        return cls(
            np.array([entry.length for entry in listed], np.int64),
            np.array([ENDINGS.index(entry.ending) for entry in listed], np.int8),
            np.array([entry.first_step for entry in listed], np.int64),
            np.array([entry.has_final_observation for entry in listed], bool),
            tuple(dict(entry.info) for entry in listed),
            dict(frames),
        )

    def __len__(self) -> int:
        return len(self.lengths)

    def entry(self, index: int) -> Entry:
        return Entry(
            int(self.lengths[index]),
            ENDINGS[self.endings[index]],
            int(self.first_steps[index]),
            bool(self.has_final_observation[index]),
            self.info[index],
        )

    def entries(self) -> list[Entry]:
        return [self.entry(index) for index in range(len(self))]

    def take(self, indices: Array) -> "Catalog":
        return Catalog(
            self.lengths[indices],
            self.endings[indices],
            self.first_steps[indices],
            self.has_final_observation[indices],
            _taken(self.info, indices),
            {path: _taken(column, indices) for path, column in self.frames.items()},
        )

    def row_counts(self, per_observation: bool) -> Array:
        """How many values each episode has of such a leaf."""
        return self.lengths + (self.has_final_observation & per_observation)

    @functools.cached_property
    def all_info(self) -> tuple[Mapping[str, Any], ...]:
        return tuple(self.info)

    @functools.cached_property
    def row_offsets(self) -> Array:
        """Each episode's first row, then the number of rows. An episode takes T + 1."""
        return offsets(self.lengths + 1)

    @functools.cached_property
    def transition_counts(self) -> Array:
        """T, or T - 1 where the last step has no next observation and needs one."""
        return self.lengths - (~self.has_final_observation & (self.endings != TERMINATED))

    @functools.cached_property
    def transition_offsets(self) -> Array:
        return offsets(self.transition_counts)
