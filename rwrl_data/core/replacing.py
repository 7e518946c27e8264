"""Episodes with whole fields transformed."""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

from rwrl_data.core import nests
from rwrl_data.core.arrays import as_array, offsets, ranges
from rwrl_data.core.errors import counted
from rwrl_data.core.nests import Nest

if TYPE_CHECKING:
    from rwrl_data.core.episodes import Episodes


def replacements(
    episodes: "Episodes", functions: Mapping[str, Callable[[Nest], Nest] | None]
) -> Iterator[dict[str, Nest]]:
    """For each episode, its rows of the fields that have a function."""
    if not len(episodes):
        raise ValueError("There are no episodes to transform.")
    mapped = {name: _mapped(episodes, name, fn) for name, fn in functions.items() if fn}
    return ({name: rows(i) for name, rows in mapped.items()} for i in range(len(episodes)))


def _mapped(
    episodes: "Episodes", field: str, function: Callable[[Nest], Nest]
) -> Callable[[int], Nest]:
    """Applies `function` to a whole field, and returns a look-up of one episode's rows."""
    catalog, layout = episodes.catalog, episodes.layout
    counts = catalog.lengths + (catalog.has_final_observation & (field == "observation"))
    rows, bounds = ranges(catalog.row_offsets[:-1], counts), offsets(counts)
    given = ((x.path[1:], layout.view(episodes.blocks, x)[rows]) for x in layout.under(field))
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
