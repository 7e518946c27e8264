"""Nests: an array, or dicts of arrays to any depth, and the paths to their leaves."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

Nest: TypeAlias = Any
Path: TypeAlias = tuple[str, ...]

DELIMITER = ":"


def path_name(path: Path) -> str:
    """('observation', 'arm') as 'observation:arm'."""
    return DELIMITER.join(path)


def flatten(nest: Nest, prefix: Path = ()) -> dict[Path, Any]:
    """The leaves by path, in dm-tree's order. Unlike in dm-tree, a list is a leaf."""
    if not isinstance(nest, Mapping):
        return {prefix: nest}
    for key in nest:
        if not isinstance(key, str):
            raise TypeError(f"{path_name(prefix)!r} has the key {key!r}; keys must be strings.")
    leaves: dict[Path, Any] = {}
    for key in sorted(nest):
        leaves.update(flatten(nest[key], (*prefix, key)))
    return leaves


def unflatten(leaves: Iterable[tuple[Path, Any]]) -> Nest:
    """The nest with these leaves. The empty path alone gives a bare leaf."""
    root: dict[str, Any] = {}
    branches: dict[Path, dict[str, Any]] = {(): root}
    for path, leaf in leaves:
        full = ("", *path)
        for depth in range(1, len(full) + 1):
            parent, key, is_leaf = branches[full[: depth - 1]], full[depth - 1], depth == len(full)
            if key in parent and (is_leaf or full[:depth] not in branches):
                raise ValueError(f"{path_name(path[: depth - 1])!r} is both a value and a dict.")
            if is_leaf:
                parent[key] = leaf
            elif key not in parent:
                parent[key] = branches[full[:depth]] = {}
    return root.get("", {})


def map_leaves(function: Callable[[Any], Any], nest: Nest) -> Nest:
    """Applies `function` to each leaf of dicts and tuples, named ones too."""
    if isinstance(nest, Mapping):
        return {key: map_leaves(function, value) for key, value in nest.items()}
    if isinstance(nest, tuple):
        return rebuilt(nest, (map_leaves(function, value) for value in nest))
    return function(nest)


def rebuilt(like: tuple[Any, ...], fields: Iterable[Any]) -> Any:
    """A tuple of the same class, named or plain."""
    return getattr(like, "_make", tuple)(fields)
