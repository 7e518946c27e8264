"""Nests whose arrays share a first axis."""

from collections.abc import Collection, Mapping

from rwrl_data.core import nests
from rwrl_data.core.arrays import Array, as_array
from rwrl_data.core.errors import counted
from rwrl_data.core.nests import Nest, Path


def leaves_of_dict(nest: Nest, noun: str) -> dict[Path, Array]:
    """The arrays of a dict that has at least one."""
    if not isinstance(nest, Mapping):
        raise TypeError(f"{noun} must be a dict of arrays, not a {type(nest).__name__}.")
    leaves = {path: as_array(x, nests.path_name(path)) for path, x in nests.flatten(nest).items()}
    if not leaves:
        raise ValueError(f"{noun} needs at least one array.")
    return leaves


def common_length(columns: Mapping[Path, Array]) -> int:
    """The number of rows, which every array must have."""
    first = next(iter(columns))
    for path, array in columns.items():
        if array.ndim == 0:
            raise ValueError(f"{nests.path_name(path)!r} is a single value, not an array of rows.")
        if len(array) != len(columns[first]):
            raise ValueError(
                f"{nests.path_name(path)!r} has {counted(len(array), 'row')}, "
                f"but {nests.path_name(first)!r} has {len(columns[first]):,}."
            )
    return len(columns[first])


def check_paths(found: Collection[Path], expected: Collection[Path]) -> None:
    """Refuses a missing leaf and an unexpected one."""
    for path in expected:
        if path not in found:
            raise ValueError(f"{nests.path_name(path)!r} is missing.")
    for path in found:
        if path not in expected:
            raise ValueError(f"{nests.path_name(path)!r} is unexpected.")
