"""Episodes with whole fields transformed."""

from collections.abc import Callable, Iterator, Mapping

from rwrl_data.store.fixed import EpisodeStore
from rwrl_data.support import nests
from rwrl_data.support.arrays import as_array, offsets
from rwrl_data.support.errors import counted
from rwrl_data.support.nests import Nest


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
    given = ((leaf.path[1:], store.leaf(leaf)[rows]) for leaf in leaves)
    result = {}
    for path, value in nests.flatten(function(nests.unflatten(given))).items():
        name = nests.path_name((field, *path))
        result[path] = as_array(value, name)
        if result[path].shape[:1] != rows.shape:
            raise ValueError(
                f"The function for {field} was given {counted(len(rows), 'row')}, but returned "
                f"{name!r} with the shape {list(result[path].shape)}."
            )
    return lambda i: nests.unflatten((p, x[bounds[i] : bounds[i + 1]]) for p, x in result.items())
