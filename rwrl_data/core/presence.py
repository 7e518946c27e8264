"""Per-step info dicts as extras, with a mask for each key that only some steps have."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rwrl_data.support import nests
from rwrl_data.support.arrays import TEXT, Array, as_array, blank
from rwrl_data.support.nests import Path


def stack_infos(infos: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """One dict a step, nested too, as one dict of arrays with a row a step.

    A key that some steps lack, or give as None, has zeros (or empty text) there, and beside it a
    boolean mask named KEY_present. A key's dtype is the one that holds all its values.
    """
    found: dict[Path, dict[int, Array]] = {}
    for step, info in enumerate(infos):
        if not isinstance(info, Mapping):
            raise TypeError(f"The info of step {step} is a {type(info).__name__}, not a dict.")
        for path, value in nests.flatten(info).items():
            if value is not None:
                found.setdefault(path, {})[step] = as_array(value, nests.path_name(path))
    columns = {}
    for path, values in found.items():
        columns[path] = _column(nests.path_name(path), values, len(infos))
        if len(values) < len(infos):
            if mask_path(path) in found:
                raise ValueError(
                    f"Only some steps have {nests.path_name(path)!r}, and the name of its mask, "
                    f"{nests.path_name(mask_path(path))!r}, is taken. Rename one of them."
                )
            mask = columns[mask_path(path)] = np.zeros(len(infos), bool)
            mask[list(values)] = True
    return nests.unflatten(sorted(columns.items()))


def mask_path(path: Path) -> Path:
    """Where the presence mask of the leaf at `path` stands."""
    return (*path[:-1], f"{path[-1]}_present")


def _column(name: str, values: Mapping[int, Array], steps: int) -> Array:
    first_step, first = next(iter(values.items()))
    for step, value in values.items():
        if value.shape != first.shape or (value.dtype == TEXT) != (first.dtype == TEXT):
            raise ValueError(
                f"{name!r} is {_describe(first)} at step {first_step}, "
                f"but {_describe(value)} at step {step}."
            )
    rows = np.stack(list(values.values()))
    column = np.full((steps, *first.shape), blank(rows.dtype), rows.dtype)
    column[list(values)] = rows
    return column


def _describe(value: Array) -> str:
    return f"{'text' if value.dtype == TEXT else value.dtype}{list(value.shape)}"
