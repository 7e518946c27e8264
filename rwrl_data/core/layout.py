"""Where each leaf of a step sits in packed rows.

Small leaves of one dtype share a block, side by side, so that a step is one contiguous read.
A wide leaf has a block to itself, and extras keep out of the blocks that every sample reads.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rwrl_data.core import nests
from rwrl_data.core.arrays import TEXT, Array
from rwrl_data.core.nests import Nest, Path

FIELDS = ("observation", "action", "reward", "discount", "extras")
REWARD: Path = ("reward",)
DISCOUNT: Path = ("discount",)

_WIDE_BYTES = 1024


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
    def is_image(self) -> bool:
        return self.dtype == np.uint8 and len(self.shape) >= 2

    def describe(self) -> str:
        kind = "text" if self.dtype == TEXT else str(self.dtype)
        aligned = " per observation" if self.per_observation and self.path[0] == "extras" else ""
        return f"{kind}{list(self.shape)}{aligned}"


class Column(NamedTuple):
    """The columns [start, stop) of one block."""

    block: int
    start: int
    stop: int


class Spec(NamedTuple):
    """The shape and dtype of one step, as nests of `dm_env.specs.Array`."""

    observation: Nest
    action: Nest
    reward: Nest
    discount: Nest
    extras: Nest


class Layout:
    """A step's leaves, and their columns."""

    def __init__(self, leaves: Iterable[Leaf]) -> None:
        self.leaves = tuple(sorted(leaves, key=lambda x: (FIELDS.index(x.path[0]), x.path)))
        self.columns: dict[Path, Column] = {}
        self._dtypes: list[np.dtype[Any]] = []
        self._widths: list[int] = []
        groups: dict[object, int] = {}
        for leaf in self.leaves:
            wide = leaf.width * leaf.dtype.itemsize > _WIDE_BYTES
            group = leaf.path if wide else (leaf.path[0] == "extras", leaf.dtype)
            block = groups.setdefault(group, len(groups))
            if block == len(self._widths):
                self._dtypes.append(leaf.dtype)
                self._widths.append(0)
            start = self._widths[block]
            self._widths[block] += leaf.width
            self.columns[leaf.path] = Column(block, start, start + leaf.width)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self.leaves == other.leaves

    def __hash__(self) -> int:
        return hash(self.leaves)

    @property
    def row_bytes(self) -> int:
        return sum(leaf.width * leaf.dtype.itemsize for leaf in self.leaves)

    def under(self, *prefix: str) -> list[Leaf]:
        """The leaves whose paths start with `prefix`."""
        return [leaf for leaf in self.leaves if leaf.path[: len(prefix)] == prefix]

    def allocate(self, rows: int) -> list[Array]:
        """Blocks of `rows` rows. Pages that are never written take no memory."""
        return [np.empty((rows, w), d) for w, d in zip(self._widths, self._dtypes, strict=True)]

    def view(self, blocks: Sequence[Array], leaf: Leaf) -> Array:
        """Every row of one leaf, without a copy."""
        block, start, stop = self.columns[leaf.path]
        return blocks[block][:, start:stop].reshape(len(blocks[block]), *leaf.shape)

    def difference(self, other: "Layout") -> str | None:
        """How `other` differs from this layout, in words, or None if it doesn't."""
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
