"""Fitting the arguments of a collector's step to its leaves."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rwrl_data.store.layout import Leaf
from rwrl_data.support import nests
from rwrl_data.support.arrays import Array, as_array, cast
from rwrl_data.support.nests import Nest, Path, check_paths


def leaves_of(nest: Nest, field: Path, batched: bool) -> list[Leaf]:
    """The leaves of a field that has values like `nest`."""
    leaves = []
    for path, value in nests.flatten(nest, field).items():
        array = as_array(value, nests.path_name(path))
        leaves.append(Leaf(path, array.shape[batched:], array.dtype, field != ("action",)))
    if not leaves:
        raise ValueError(f"{field[-1]!r} is an empty dict; it needs at least one array.")
    return leaves


def fitted(
    nest: Nest, name: str, leaves: Mapping[Path, Leaf], num_envs: int | None, envs: Array
) -> dict[Path, Array]:
    """A row for each of `envs`, by the leaf's path. `leaves` is keyed by the path within `nest`."""
    given = {} if nest is None else nests.flatten(nest)
    check_paths([(name, *path) for path in given], [(name, *path) for path in leaves])
    rows = {}
    for path, leaf in leaves.items():
        value, label = given[path], nests.path_name((name, *path))
        if num_envs is None:
            rows[leaf.path] = cast(value, leaf.shape, leaf.dtype, label)[None]
            continue
        if isinstance(value, tuple):  # As an array, its first axis would pass for environments.
            raise TypeError(f"{label!r} is a tuple. Pass an array, or a dict of arrays.")
        array = as_array(value, label)
        array = cast(array, (num_envs, *leaf.shape), array.dtype, label)
        # Only the active rows must fit: the others may hold anything.
        rows[leaf.path] = cast(array[envs], (len(envs), *leaf.shape), leaf.dtype, label)
    return rows


def scalars(value: Any, name: str, count: int) -> Array:
    """[count], from that shape or [count, 1], or from a single value if `count` is 1."""
    array = as_array(value, name)
    if array.shape not in ((count,), (count, 1)) and (count, array.ndim) != (1, 0):
        wanted = "be a single value" if count == 1 else f"have the shape [{count}]"
        raise ValueError(f"{name!r} must {wanted}, not {list(array.shape)}.")
    return array.reshape(count)


def flags(value: Any, name: str, count: int) -> Array:
    """`count` booleans. One bool stands for all."""
    if isinstance(value, bool):
        return np.full(count, value)
    return cast(scalars(value, name, count), (count,), np.dtype(bool), name)
