"""Where each leaf of a step sits in packed rows.

A *slab* is a matrix with a row for each step. Small leaves of one dtype share a slab, side by side,
so that a step is one contiguous read. A wide leaf has a slab to itself, and extras keep out of the
slabs that every sample reads. Rewards and discounts have their own, since sums read many in a row.
An *encoded* leaf is in no slab: the catalog has each episode's `Frames` of it.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rwrl_data.support import nests
from rwrl_data.support.arrays import TEXT, Array
from rwrl_data.support.errors import unknown_name
from rwrl_data.support.nests import DELIMITER, Nest, Path, path_name

FIELDS = ("observation", "action", "reward", "discount", "extras")
REWARD: Path = ("reward",)
DISCOUNT: Path = ("discount",)

_WIDE_BYTES = 1024


class Closing(enum.Enum):
    """What a leaf holds in the row that closes an episode, after its last step."""

    OBSERVED = enum.auto()  # The final observation, or the one before it where that is unknown.
    REPEATED = enum.auto()  # The last step's value again, which `next_action` gives.
    BLANK = enum.auto()  # Zeros, or empty text.


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One array of a step. A leaf that is `per_observation` has T+1 rows, any other T."""

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    per_observation: bool

    @functools.cached_property
    def name(self) -> str:
        return nests.path_name(self.path)

    @functools.cached_property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.width * self.dtype.itemsize

    @property
    def is_image(self) -> bool:
        return self.dtype == np.uint8 and len(self.shape) >= 2

    @property
    def closing(self) -> Closing:
        if self.per_observation:
            return Closing.OBSERVED
        return Closing.REPEATED if self.path[0] == "action" else Closing.BLANK

    def describe(self) -> str:
        kind = "text" if self.dtype == TEXT else str(self.dtype)
        aligned = " per observation" if self.per_observation and self.path[0] == "extras" else ""
        return f"{kind}{list(self.shape)}{aligned}"


REWARD_LEAF = Leaf(REWARD, (), np.dtype(np.float32), per_observation=False)


class Column(NamedTuple):
    """The columns [start, stop) of one slab."""

    slab: int
    start: int
    stop: int


class Spec(NamedTuple):
    """The shapes and dtypes of one step, as `Episodes.spec` gives them.

    Attributes:
        observation, action, reward, discount, extras: each a nest of `dm_env.specs.Array`.

    Example:
        >>> episode = rd.Episode({"x": np.zeros((3, 4))}, [0, 1], [0, 0], [1, 1])
        >>> rd.Episodes.from_episodes([episode]).spec.observation["x"].shape
        (4,)
    """

    observation: Nest
    action: Nest
    reward: Nest
    discount: Nest
    extras: Nest


class Layout:
    """A step's leaves, and their columns. Two are equal if their decoded steps look the same.

    Args:
        encoded: the observation's leaves that stay encoded, each with the name of its codec.
    """

    def __init__(self, leaves: Iterable[Leaf], encoded: Mapping[Path, str] = {}) -> None:
        self.leaves = tuple(sorted(leaves, key=lambda x: (FIELDS.index(x.path[0]), x.path)))
        self.encoded = {x.path: encoded[x.path] for x in self.leaves if x.path in encoded}
        self.columns: dict[Path, Column] = {}
        self.dtypes: list[np.dtype[Any]] = []  # Of each slab.
        self.widths: list[int] = []
        self._slabs: dict[object, int] = {}
        self._under: dict[Path, list[Leaf]] = {}
        for leaf in self.leaves:
            for depth in range(len(leaf.path) + 1):
                self._under.setdefault(leaf.path[:depth], []).append(leaf)
            if leaf.path in encoded:
                continue
            slab = self._slabs.setdefault(_group(leaf), len(self._slabs))
            if slab == len(self.widths):
                self.dtypes.append(leaf.dtype)
                self.widths.append(0)
            start = self.widths[slab]
            self.widths[slab] += leaf.width
            self.columns[leaf.path] = Column(slab, start, start + leaf.width)
        self.packed = tuple(leaf for leaf in self.leaves if leaf.path in self.columns)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self.leaves == other.leaves

    def __hash__(self) -> int:
        return hash(self.leaves)

    @functools.cached_property
    def row_bytes(self) -> int:
        """Of the slabs."""
        return sum(leaf.nbytes for leaf in self.packed)

    @functools.cached_property
    def decoded_row_bytes(self) -> int:
        return sum(leaf.nbytes for leaf in self.leaves)

    @property
    def reward_slab(self) -> int:
        """Which slab has the two columns of the rewards and the discounts."""
        return self.columns[REWARD].slab

    def under(self, *prefix: str) -> list[Leaf]:
        """The leaves whose paths start with `prefix`."""
        return list(self._under.get(prefix, ()))

    def view(self, slabs: Sequence[Array], leaf: Leaf) -> Array:
        """Every row of one leaf, without a copy."""
        slab, start, stop = self.columns[leaf.path]
        return slabs[slab][:, start:stop].reshape(len(slabs[slab]), *leaf.shape)

    def digested_slabs(self) -> list[list[int]]:
        """The slabs that a fingerprint reads side by side. Saved states rest on this grouping."""
        groups = {slab: [slab] for slab in range(len(self.widths))}
        floats = self._slabs.get(("steps", np.dtype(np.float32)))
        if floats is not None:
            groups[floats] += groups.pop(self.reward_slab)
        return list(groups.values())

    def difference(self, other: "Layout") -> str | None:
        """How `other` differs from this layout, in words, or None if it doesn't."""
        if other is self:
            return None
        theirs = {leaf.path: leaf for leaf in other.leaves}
        for leaf in self.leaves:
            found = theirs.pop(leaf.path, None)
            if found is None:
                return f"{leaf.name!r} is missing"
            if found != leaf:
                return f"{leaf.name!r} is {found.describe()}, not {leaf.describe()}"
        return f"{next(iter(theirs.values())).name!r} is unexpected" if theirs else None

    def spec(self) -> Spec:
        from dm_env import specs

        def array_spec(leaf: Leaf) -> specs.Array:
            if leaf.dtype == TEXT:
                return specs.StringArray(leaf.shape, name=leaf.name)
            return specs.Array(leaf.shape, leaf.dtype, name=leaf.name)

        fields = nests.unflatten((leaf.path, array_spec(leaf)) for leaf in self.leaves)
        return Spec(**{"extras": {}, **fields})


def _group(leaf: Leaf) -> object:
    """A key that is equal for leaves that share a slab."""
    if leaf.path in (REWARD, DISCOUNT):
        return "rewards"
    if leaf.nbytes > _WIDE_BYTES:
        return leaf
    return "extras" if leaf.path[0] == "extras" else "steps", leaf.dtype


Names: TypeAlias = str | Sequence[str]


def as_names(option: str, names: Names) -> tuple[str, ...]:
    """One name or several, sorted and without repeats."""
    listed = [names] if isinstance(names, str) else list(names)
    if not all(isinstance(name, str) for name in listed):
        raise TypeError(f"{option} must be names, such as 'arm{DELIMITER}angle', not {names!r}.")
    return tuple(sorted(set(listed)))


def select(leaves: Sequence[Leaf], keys: Names | None, flat: bool) -> list[Leaf]:
    """The observation leaves that `keys` names, in dm-tree's order."""
    paths = select_paths([leaf.path for leaf in leaves], keys)
    chosen = [leaf for leaf in leaves if leaf.path in paths]
    for leaf in chosen:
        if flat and leaf.dtype == TEXT:
            raise ValueError(f"{leaf.name!r} is text, which can't be flat. Leave it out by keys=.")
    return sorted(chosen, key=lambda leaf: leaf.path)


def select_paths(paths: Collection[Path], keys: Names | None, option: str = "keys") -> set[Path]:
    """Those of the observation's paths that `keys` names. A dict's name takes it all."""
    if keys is None:
        return set(paths)
    by_name: dict[str, set[Path]] = {}
    for path in paths:
        for depth in range(2, len(path) + 1):
            by_name.setdefault(path_name(path[1:depth]), set()).add(path)
    if not by_name:
        raise ValueError(f"{option}= picks from a dict, but the observation is a bare array.")
    names = as_names(option, keys)
    if not names:
        raise ValueError(f"{option}= is empty. Name at least one leaf, or pass None for all.")
    for name in names:
        if name not in by_name:
            if (ours := name.removeprefix("observation.").replace(".", DELIMITER)) in by_name:
                raise ValueError(f"Unknown observation key {name!r}. Did you mean {ours!r}?")
            raise unknown_name("observation key", name, by_name)
    return set().union(*(by_name[name] for name in names))
