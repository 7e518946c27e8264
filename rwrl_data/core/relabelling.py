"""Episodes with new rewards or extras, computed from their transitions."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rwrl_data.core.samples import Transition
from rwrl_data.store.allocation import allocate
from rwrl_data.store.fixed import EpisodeStore
from rwrl_data.store.layout import REWARD, Layout, Leaf
from rwrl_data.support import nests
from rwrl_data.support.arrays import Array, as_array, blank, cast, ranges
from rwrl_data.support.errors import counted
from rwrl_data.support.nests import Path

_BATCH_BYTES = 2**24


def relabel(
    store: EpisodeStore, functions: Mapping[Path, Callable[[Transition], Any]]
) -> EpisodeStore:
    """A copy in which what each function gives for the steps is at its path."""
    store = EpisodeStore(store.layout, store.compact_slabs(), store.catalog)
    rows, size = (
        ranges(store.index.first_rows, store.index.lengths),
        _BATCH_BYTES // store.layout.row_bytes + 1,
    )
    columns: dict[Path, Array] = {}
    for root, function in functions.items():
        parts = [
            _labels(function, root, store, rows[at : at + size]) for at in range(0, len(rows), size)
        ]
        columns |= {path: np.concatenate([part[path] for part in parts]) for path in parts[0]}
    kept = [
        x
        for x in store.layout.leaves
        if x.path[:1] not in functions and x.path[:2] not in functions
    ]
    added = [Leaf(path, x.shape[1:], x.dtype, per_observation=False) for path, x in columns.items()]
    layout = Layout([*kept, *added])
    slabs = allocate(layout, store.num_rows)
    for leaf in kept:
        layout.view(slabs, leaf)[...] = store.leaf(leaf)
    for leaf in added:
        values = layout.view(slabs, leaf)
        values[...], values[rows] = blank(leaf.dtype), columns[leaf.path]
    return EpisodeStore(layout, slabs, store.catalog)


def _labels(
    function: Callable[[Transition], Any], root: Path, store: EpisodeStore, rows: Array
) -> dict[Path, Array]:
    labels = {}
    for path, value in nests.flatten(function(_steps(store, rows)), root).items():
        name = nests.path_name(path)
        labels[path] = array = as_array(value, name)
        if array.shape[:1] != rows.shape:
            raise ValueError(
                f"The function for {name!r} was given {counted(len(rows), 'step')}, but returned "
                f"the shape {list(array.shape)}. Return a value for each step."
            )
    if root == REWARD:
        given = labels.get(REWARD, np.empty(0))
        given = given[:, 0] if given.shape[1:] == (1,) else given
        return {REWARD: cast(given, rows.shape, np.dtype(np.float32), "reward")}
    return labels


def _steps(store: EpisodeStore, rows: Array) -> Transition:
    """Unlike a view, this has the steps without a next observation: the closing row repeats it."""
    fields = nests.unflatten((x.path, store.leaf(x)[rows]) for x in store.layout.leaves)
    observed = (leaf for leaf in store.layout.leaves if leaf.per_observation)
    following = nests.unflatten((x.path, store.leaf(x)[rows + 1]) for x in observed)
    extras = {f"next_{name}": x for name, x in following.get("extras", {}).items()}
    extras |= fields.pop("extras", {})
    return Transition(**fields, next_observation=following["observation"], extras=extras or ())
