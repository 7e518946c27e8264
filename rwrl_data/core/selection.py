"""Which observation leaves `keys=` and `flat=` keep, for datasets and environments alike."""

from collections.abc import Sequence
from typing import TypeAlias

from rwrl_data.core.arrays import TEXT
from rwrl_data.core.errors import unknown_name
from rwrl_data.core.layout import Leaf
from rwrl_data.core.nests import DELIMITER, path_name

Names: TypeAlias = str | Sequence[str]


def as_names(option: str, names: Names) -> tuple[str, ...]:
    """One name or several, sorted and without repeats."""
    listed = [names] if isinstance(names, str) else list(names)
    if not all(isinstance(name, str) for name in listed):
        raise TypeError(f"{option} must be names, such as 'arm{DELIMITER}angle', not {names!r}.")
    return tuple(sorted(set(listed)))


def select(leaves: Sequence[Leaf], keys: Names | None, flat: bool) -> list[Leaf]:
    """The observation leaves that `keys` names, in dm-tree's order. A dict's name takes it all."""
    chosen = list(leaves)
    if keys is not None:
        by_name: dict[str, set[Leaf]] = {}
        for leaf in leaves:
            for depth in range(2, len(leaf.path) + 1):
                by_name.setdefault(path_name(leaf.path[1:depth]), set()).add(leaf)
        if not by_name:
            raise ValueError("keys= picks from a dict, but the observation is a bare array.")
        names = as_names("keys", keys)
        if not names:
            raise ValueError("keys= is empty. Name at least one leaf, or pass None for all.")
        for name in names:
            if name not in by_name:
                raise unknown_name("observation key", name, by_name)
        chosen = [leaf for leaf in leaves if any(leaf in by_name[name] for name in names)]
    for leaf in chosen:
        if flat and leaf.dtype == TEXT:
            raise ValueError(f"{leaf.name!r} is text, which can't be flat. Leave it out by keys=.")
    return sorted(chosen, key=lambda leaf: leaf.path)
