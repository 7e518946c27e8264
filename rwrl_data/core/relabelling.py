"""Episodes with new fields: computed from their transitions, or from a whole old field."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from rwrl_data.core.deferred import DeferredPixels, deferred_values
from rwrl_data.core.samples import Transition
from rwrl_data.store.allocation import allocate
from rwrl_data.store.fixed import EpisodeStore
from rwrl_data.store.layout import REWARD, Layout, Leaf
from rwrl_data.support import nests
from rwrl_data.support.arrays import Array, as_array, blank, cast, offsets, ranges
from rwrl_data.support.errors import counted
from rwrl_data.support.nests import Nest, Path

_BATCH_BYTES = 2**24


def relabel(
    store: EpisodeStore, functions: Mapping[Path, Callable[[Transition], Any]]
) -> EpisodeStore:
    """A copy in which each path of `functions` holds that function's value for each step."""
    store = EpisodeStore(store.layout, store.compact_slabs(), store.catalog)
    rows = ranges(store.index.first_rows, store.index.lengths)
    size = _BATCH_BYTES // store.layout.decoded_row_bytes + 1
    columns: dict[Path, Array] = {}
    for root, function in functions.items():
        parts = [
            _labels(function, root, store, rows[at : at + size]) for at in range(0, len(rows), size)
        ]
        columns |= {path: np.concatenate([part[path] for part in parts]) for path in parts[0]}
    kept = [x for x in store.layout.leaves if not {x.path[:1], x.path[:2]} & functions.keys()]
    added = [Leaf(path, x.shape[1:], x.dtype, per_observation=False) for path, x in columns.items()]
    layout = Layout([*kept, *added], store.layout.encoded)
    slabs = allocate(layout, store.num_rows)
    for leaf in set(kept) & set(layout.packed):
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
    """One-step transitions. Unlike a view, this includes a last step without a next observation."""
    fields = nests.unflatten((x.path, deferred_values(store, x, rows)) for x in store.layout.leaves)
    observed = (leaf for leaf in store.layout.leaves if leaf.per_observation)
    following = nests.unflatten((x.path, deferred_values(store, x, rows + 1)) for x in observed)
    extras = {f"next_{name}": x for name, x in following.get("extras", {}).items()}
    extras |= fields.pop("extras", {})
    return Transition(**fields, next_observation=following["observation"], extras=extras or ())


def replacements(
    store: EpisodeStore, functions: Mapping[str, Callable[[Nest], Nest] | None]
) -> Iterator[dict[str, Nest]]:
    """For each episode, its rows of the fields that have a function."""
    if not len(store.catalog):
        raise ValueError("There are no episodes to transform.")
    mapped = {name: _mapped(store, name, fn) for name, fn in functions.items() if fn}
    return ({name: rows(i) for name, rows in mapped.items()} for i in range(len(store.catalog)))


def _mapped(
    store: EpisodeStore, field: str, function: Callable[[Nest], Nest]
) -> Callable[[int], Nest]:
    """Applies `function` to a whole field, and returns a look-up of one episode's rows."""
    leaves = store.layout.under(field)
    rows = store.rows_with(leaves[0])
    bounds = offsets(store.catalog.row_counts(leaves[0].per_observation))
    given = ((leaf.path[1:], deferred_values(store, leaf, rows)) for leaf in leaves)
    result, encoded = {}, {}
    for path, value in nests.flatten(function(nests.unflatten(given))).items():
        if isinstance(value, DeferredPixels) and value.is_untouched and value.store is store:
            encoded[path] = store.catalog.frames[value.leaf.path]
            continue
        name = nests.path_name((field, *path))
        result[path] = as_array(value, name)
        if result[path].shape[:1] != rows.shape:
            raise ValueError(
                f"The function for {field} was given {counted(len(rows), 'row')}, but returned "
                f"{name!r} with the shape {list(result[path].shape)}."
            )

    def of_episode(number: int) -> Nest:
        own = {path: x[bounds[number] : bounds[number + 1]] for path, x in result.items()}
        return nests.unflatten([*own.items(), *((path, x[number]) for path, x in encoded.items())])

    return of_episode
