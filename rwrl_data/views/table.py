"""Tables: nested arrays with a common first axis."""

import abc
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rwrl_data.store import kernel
from rwrl_data.store.gather import Gather, Output
from rwrl_data.store.layout import Column, Layout, Leaf, Names, as_names
from rwrl_data.store.store import Source, store_of
from rwrl_data.support import nests
from rwrl_data.support.arrays import Array, checked_indices, read_only
from rwrl_data.support.errors import counted, unknown_name
from rwrl_data.support.fingerprint import fingerprint
from rwrl_data.support.nests import Nest, Path, common_length, leaves_of_dict
from rwrl_data.views.options import extra_name
from rwrl_data.views.steps import transitions
from rwrl_data.views.view import View


class TableView(View[dict[str, Any]]):
    """What all tables can do. A sample is a dict, nested like the table."""

    _columns: dict[Path, Array]

    @abc.abstractmethod
    def _in_order(self, column: Array) -> Array:
        """A column's values, from the first record to the last."""

    def keys(self) -> list[str]:
        """The table's fields, so that `dict(table)` and `{**table}` work.

        Returns:
            The names at the top level.

        Example:
            >>> rd.Table({"goal": {"x": [0]}, "score": [1]}).keys()
            ['goal', 'score']
        """
        return list(dict.fromkeys(path[0] for path in self._columns))

    def __contains__(self, name: object) -> bool:
        return name in self.keys()

    def __getitem__(self, key: Any) -> Any:
        """A whole, read-only field for a name (':' separates levels), and otherwise records."""
        if not isinstance(key, str):
            return super().__getitem__(key)
        prefix = (key,) if key in self else tuple(key.split(nests.DELIMITER))
        found = [
            (path[len(prefix) :], read_only(self._in_order(column)))
            for path, column in self._columns.items()
            if path[: len(prefix)] == prefix
        ]
        if not found:
            raise KeyError(str(unknown_name("field", key, map(nests.path_name, self._columns))))
        return nests.unflatten(found)

    def subset(self, indices: Any) -> "Table":
        """A copy of some records.

        Args:
            indices: integers, a slice or a mask.

        Returns:
            A `Table`.

        Raises:
            IndexError: an index is outside the table, or the mask has another length.

        Example:
            >>> table = rd.Table({"score": [3, 1, 4]})
            >>> table.subset(table["score"] > 1)["score"].tolist()
            [3, 4]
        """
        with self._space.lock:
            picked = checked_indices(indices, len(self), "records").reshape(-1)
            return Table._owning(self.read(picked))

    def read(self, indices: Array) -> dict[str, Any]:
        slabs = tuple([x.reshape(len(x), math.prod(x.shape[1:])) for x in self._columns.values()])
        arrays = kernel.host.gather(self._gather, slabs, (np.ascontiguousarray(indices, np.int64),))
        return nests.unflatten(zip(self._columns, arrays, strict=True))

    def identity(self) -> dict[str, Any]:
        columns = map(self._in_order, self._columns.values())
        return {"view": "table", "data": fingerprint(list(self._columns), columns)}

    @functools.cached_property
    def _gather(self) -> Gather:
        """Reads these rows of every column. Each column serves as a slab of its own."""
        columns = self._columns.values()
        outputs = (
            Output(0, (Column(number, 0, math.prod(x.shape[1:])),), x.shape[1:], x.dtype)
            for number, x in enumerate(columns)
        )
        return Gather(outputs, [x.dtype for x in columns])

    def __repr__(self) -> str:
        leaves = (Leaf(path, x.shape[1:], x.dtype, False) for path, x in self._columns.items())
        described = ", ".join(f"{leaf.name} {leaf.describe()}" for leaf in leaves)
        return f"{type(self).__name__}({counted(len(self), 'record')}: {described})"


class Table(TableView):
    """A read-only copy of nested arrays with a common first axis.

    It is a `View` whose samples are dicts. `table["name"]` gives a whole field.

    Args:
        fields: a dict of arrays, nested to any depth.

    Raises:
        ValueError: the arrays differ in their number of rows.

    Example:
        >>> table = rd.Table({"goal": {"xy": np.zeros((3, 2))}, "score": [3, 1, 4]})
        >>> table["goal:xy"].shape, table[[2, 0]]["score"].tolist()
        ((3, 2), [4, 3])
    """

    def __init__(self, fields: Mapping[str, Nest]) -> None:
        given = dict(fields) if isinstance(fields, TableView) else fields
        self._columns = {path: x.copy() for path, x in leaves_of_dict(given, "A table").items()}
        self._size = common_length(self._columns)

    @classmethod
    def from_episodes(
        cls,
        source: Source,
        *,
        steps: Any = None,
        flat: bool = False,
        keys: Names | None = None,
        extras: Names | None = None,
        gamma: float = 0.99,
    ) -> "Table":
        """Transitions as `observations, actions, rewards, masks, next_observations` and extras.

        Args:
            source: `Episodes`, or a `ReplayBuffer`.
            steps: the transitions to keep, as integers, a slice or a mask. By default all.
            flat: makes the observation's leaves one float32 vector, in sorted order.
            keys: the observation's leaves to keep; ':' separates levels. By default all.
            extras: any that `transitions` takes. By default all that are stored.
            gamma: γ of the extra `return_to_go`.

        Returns:
            A `Table`. `masks` is float32: 0 where an episode terminates, and 1 elsewhere, time
            limits included.

        Example:
            >>> rd.Table.from_episodes(rd.Episodes.example(), steps=[0, 3])["rewards"].tolist()
            [1.0, 8.0]
        """
        layout = store_of(source).layout
        names = _stored_names(layout) if extras is None else as_names("extras", extras)
        view = transitions(source, flat=flat, keys=keys, extras=[*names, "is_last"], gamma=gamma)
        with view._space.lock:
            wanted = slice(None) if steps is None else steps
            batch = view.read(checked_indices(wanted, len(view), "transitions").reshape(-1))
        terminal = batch.extras["is_last"] & (batch.discount == 0)
        fields = {
            "observations": batch.observation,
            "actions": batch.action,
            "rewards": batch.reward,
            "masks": (~terminal).astype(np.float32),
            "next_observations": batch.next_observation,
        }
        further = {f"extras:{x}" if x in fields else x: batch.extras[x] for x in names}
        return cls._owning(fields | further)

    @classmethod
    def _owning(cls, fields: Mapping[str, Nest]) -> "Table":
        """A table that takes over these arrays, which nothing else may refer to."""
        table = cls.__new__(cls)
        table._columns = nests.flatten(fields)
        table._size = common_length(table._columns)
        return table

    def __len__(self) -> int:
        return self._size

    def identity(self) -> dict[str, Any]:
        return dict(self._identity)

    @functools.cached_property
    def _identity(self) -> dict[str, Any]:
        return super().identity()

    def _in_order(self, column: Array) -> Array:
        return column


def _stored_names(layout: Layout) -> tuple[str, ...]:
    """What `extras=` calls the stored fields, and their next values where they have any."""
    own = {leaf.path[1] for leaf in layout.under("extras")}
    aligned = [x for x in own if all(leaf.per_observation for leaf in layout.under("extras", x))]
    names = sorted(own | {f"next_{name}" for name in aligned})
    return tuple(map(extra_name, names))
