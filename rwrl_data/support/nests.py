"""Nests: an array, or dicts of arrays to any depth, and the paths to their leaves."""

import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from rwrl_data.support.arrays import Array, as_array
from rwrl_data.support.errors import counted
from rwrl_data.support.recycling import recycled_empty

Nest: TypeAlias = Any
Path: TypeAlias = tuple[str, ...]

DELIMITER = ":"
_LARGE_BYTES = 2**17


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


def leaves_in(nest: Nest) -> list[Any]:
    """The leaves of dicts and tuples, in the nest's own order."""
    found: list[Any] = []
    map_leaves(found.append, nest)
    return found


def num_rows(batch: Nest) -> int:
    while isinstance(batch, Mapping | tuple):
        children = batch.values() if isinstance(batch, Mapping) else batch
        batch = next(x for x in children if not isinstance(x, Mapping | tuple) or x)
    return int(batch.shape[0])


def concatenated(batches: Sequence[Nest]) -> Nest:
    """Batches of one structure as one."""
    first = batches[0]
    if isinstance(first, np.ndarray):
        if first.nbytes < _LARGE_BYTES or first.dtype.hasobject:
            return np.concatenate(batches)
        shape = (sum(map(len, batches)), *first.shape[1:])
        return np.concatenate(batches, out=recycled_empty(shape, np.result_type(*batches)))
    if isinstance(first, dict):
        return {key: concatenated([batch[key] for batch in batches]) for key in first}
    return rebuilt(first, map(concatenated, zip(*batches, strict=True)))


def reshaped(batch: Nest, shape: tuple[int, ...]) -> Nest:
    """A batch with `shape` in place of its first axis, without a copy."""
    return map_leaves(lambda rows: rows.reshape(shape + rows.shape[1:]), batch)


def side_by_side(batches: Sequence[Nest], parts: int) -> Nest:
    """Cuts each batch into `parts` equal ones, and joins those in turn: [parts, rows, ...]."""
    first = batches[0]
    if isinstance(first, np.ndarray):
        cut = [x.reshape(parts, len(x) // parts, *x.shape[1:]) for x in batches]
        if first.nbytes < _LARGE_BYTES or first.dtype.hasobject:
            return np.concatenate(cut, 1)
        shape = (parts, sum(map(len, batches)) // parts, *first.shape[1:])
        return np.concatenate(cut, 1, out=recycled_empty(shape, np.result_type(*batches)))
    if isinstance(first, dict):
        return {key: side_by_side([batch[key] for batch in batches], parts) for key in first}
    return rebuilt(first, (side_by_side(fields, parts) for fields in zip(*batches, strict=True)))


def split_rows(batch: Nest, parts: int) -> Iterable[Nest]:
    """A batch as `parts` equal ones, without a copy."""
    if parts == 1:
        return [batch]
    if isinstance(batch, np.ndarray):
        return batch.reshape(parts, len(batch) // parts, *batch.shape[1:])
    if not batch:
        return itertools.repeat(batch, parts)
    if isinstance(batch, dict):
        values = zip(*(split_rows(value, parts) for value in batch.values()), strict=True)
        return map(dict, map(zip, itertools.repeat(list(batch)), values))
    fields = zip(*(split_rows(field, parts) for field in batch), strict=True)
    return map(tuple.__new__, itertools.repeat(type(batch)), fields)


def builder(positions: Nest) -> Callable[[Sequence[Any]], Nest]:
    """A quick function from a list of leaves to the nest that `positions` describes.

    Each leaf of `positions` is an index into that list.
    """
    if isinstance(positions, int):
        return operator.itemgetter(positions)
    if positions is None:
        return lambda _: None
    children = list(positions.values() if isinstance(positions, Mapping) else positions)
    parts, kind = [builder(child) for child in children], type(positions)
    if not isinstance(positions, Mapping):
        # A sample of bare arrays and its extras, for which each call below would count.
        if len(children) > 2 and all(type(x) is int for x in children[:-1]):
            arrays, extras = operator.itemgetter(*children[:-1]), parts[-1]
            if children[-1] != ():
                return lambda flat: tuple.__new__(kind, (*arrays(flat), extras(flat)))
            return lambda flat: tuple.__new__(kind, (*arrays(flat), ()))
        return lambda flat: tuple.__new__(kind, [part(flat) for part in parts])
    keys = list(positions)
    if len(keys) == 1 and kind is dict:
        [key], [part] = keys, parts
        return lambda flat: {key: part(flat)}
    if len(children) > 1 and all(isinstance(child, int) for child in children):
        pick = operator.itemgetter(*children)
        return lambda flat: kind(zip(keys, pick(flat), strict=False))
    return lambda flat: kind(zip(keys, [part(flat) for part in parts], strict=False))


def rebuilt(like: tuple[Any, ...], fields: Iterable[Any]) -> Any:
    """A tuple of the same class, named or plain."""
    return getattr(like, "_make", tuple)(fields)


def leaves_of_dict(nest: Nest, noun: str) -> dict[Path, Array]:
    """The arrays of a dict that has at least one."""
    if not isinstance(nest, Mapping):
        raise TypeError(f"{noun} must be a dict of arrays, not a {type(nest).__name__}.")
    leaves = {path: as_array(x, path_name(path)) for path, x in flatten(nest).items()}
    if not leaves:
        raise ValueError(f"{noun} needs at least one array.")
    return leaves


def common_length(columns: Mapping[Path, Array]) -> int:
    """The number of rows, which every array must have."""
    first = next(iter(columns))
    for path, array in columns.items():
        if array.ndim == 0:
            raise ValueError(f"{path_name(path)!r} is a single value, not an array of rows.")
        if len(array) != len(columns[first]):
            raise ValueError(
                f"{path_name(path)!r} has {counted(len(array), 'row')}, "
                f"but {path_name(first)!r} has {len(columns[first]):,}."
            )
    return len(columns[first])


def check_paths(found: Collection[Path], expected: Collection[Path]) -> None:
    """Refuses a missing leaf and an unexpected one."""
    for path in expected:
        if path not in found:
            raise ValueError(f"{path_name(path)!r} is missing.")
    for path in found:
        if path not in expected:
            raise ValueError(f"{path_name(path)!r} is unexpected.")
