"""One episode of a Minari dataset in Arrow or Parquet.

Minari's own reader stops at a table's first batch, which cuts long episodes short, and fails on
nested infos. So the table is read with PyArrow, by the spaces that Minari has parsed.
"""

import io
from typing import Any

import numpy as np

from rwrl_data.formats.files import Location
from rwrl_data.support.errors import DataError
from rwrl_data.support.nests import Nest
from rwrl_data.support.optional import require


def read_episode(folder: Location, storage: Any) -> dict[str, Any]:
    """The fields that `MinariStorage.get_episodes` gives."""
    import pyarrow.dataset

    if not folder.is_folder():
        raise DataError("the episode's folder is missing.")
    table = pyarrow.dataset.dataset(
        folder.path, format=storage.FORMAT, ignore_prefixes=["_", ".", "metadata.json"]
    ).to_table()
    columns = {name: table[name].combine_chunks() for name in table.column_names}
    # The last row holds the final observation, and padding.
    fields = {key: _values(columns[key][:-1]) for key in ("rewards", "terminations", "truncations")}
    return {
        **fields,
        "observations": _by_space(columns["observations"], storage.observation_space),
        "actions": _by_space(columns["actions"][:-1], storage.action_space),
        "infos": _infos(columns["infos"]) if "infos" in columns else {},
    }


def _by_space(column: Any, space: Any) -> Nest:
    import pyarrow

    children = getattr(space, "spaces", None)
    if isinstance(children, tuple):
        return tuple(_by_space(column.field(str(n)), child) for n, child in enumerate(children))
    if children is not None:
        return {name: _by_space(column.field(name), child) for name, child in children.items()}
    if pyarrow.types.is_binary(column.type):
        images = require("PIL.Image", "minari", "Reading Minari")
        values = np.stack([np.asarray(images.open(io.BytesIO(x))) for x in column.to_pylist()])
    else:
        values = _values(column)
    return values.reshape(len(column), *(space.shape or ()))


def _infos(column: Any) -> Nest:
    infos = {}
    for field, child in zip(column.type, column.flatten(), strict=True):
        if hasattr(child, "field"):
            infos[field.name] = _infos(child)
        elif (shape := (field.metadata or {}).get(b"shape")) is not None:
            sizes = [int(size) for size in shape.split(b",") if size]
            infos[field.name] = _values(child).reshape(len(child), *sizes)
        else:
            infos[field.name] = _values(child)
    return infos


def _values(column: Any) -> Any:
    import pyarrow

    if pyarrow.types.is_fixed_size_list(column.type):
        return _values(column.flatten()).reshape(len(column), column.type.list_size)
    values = column.to_numpy(zero_copy_only=False)
    return np.stack(values) if pyarrow.types.is_list(column.type) else values
