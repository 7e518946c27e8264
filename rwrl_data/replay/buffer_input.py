"""Checking and casting what is added to a buffer, before anything is written."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rwrl_data.core.episode import warn_of_boolean_discount
from rwrl_data.core.samples import Transition
from rwrl_data.store.allocation import allocate
from rwrl_data.store.fixed import EpisodeStore
from rwrl_data.store.layout import DISCOUNT, REWARD, Layout, Leaf
from rwrl_data.support import nests
from rwrl_data.support.arrays import Array, as_array, cast
from rwrl_data.support.nests import Nest, Path, check_paths
from rwrl_data.views.options import extra_name

_FLOAT32 = np.dtype(np.float32)
_SCALARS = frozenset({float, int, np.float32, np.float64})


def layout_of(example: Any) -> Layout:
    """The layout in which such transitions are stored."""
    example = _as_transition(example)
    extras = dict(example.extras or {})
    aligned = {name for name in extras if f"next_{name}" in extras}
    stored = {name: x for name, x in extras.items() if name not in {f"next_{n}" for n in aligned}}
    fields = {"observation": example.observation, "action": example.action, "extras": stored}
    leaves = [Leaf(path, (), _FLOAT32, per_observation=False) for path in (REWARD, DISCOUNT)]
    for path, value in nests.flatten(fields).items():
        array = as_array(value, nests.path_name(path))
        per_observation = path[0] == "observation" or (path[0] == "extras" and path[1] in aligned)
        leaves.append(Leaf(path, array.shape, array.dtype, per_observation))
    layout = Layout(leaves)
    Fitter(layout).fit(example)
    return layout


class Fitter:
    """Takes a transition apart into the values of `observed` and `stepped` leaves."""

    def __init__(self, layout: Layout) -> None:
        self.observed = [leaf for leaf in layout.leaves if leaf.per_observation]
        self.stepped = [
            x for x in layout.leaves if not x.per_observation and x.path not in (REWARD, DISCOUNT)
        ]
        wanted = [
            [(leaf.path, leaf) for leaf in self.observed],
            [(_next_path(leaf.path), leaf) for leaf in self.observed],
            [(leaf.path, leaf) for leaf in self.stepped],
        ]
        self._paths = [path for group in wanted for path, _ in group]
        self._groups = [
            [
                (Transition._fields.index(p[0]), p[1:], x.shape, x.dtype, nests.path_name(p))
                for p, x in group
            ]
            for group in wanted
        ]
        self._dicts = [
            (Transition._fields.index(prefix[0]), prefix[1:], len(keys))
            for prefix, keys in _children(self._paths).items()
        ]
        self._has_extras = bool(layout.under("extras"))
        self.extra_names = [extra_name(path[1]) for path in self._paths if path[0] == "extras"]

    def fit(self, transition: Any) -> tuple[list[Array], list[Array], list[Array], float, float]:
        """The values at the step, at the next step, and of the step; its reward and discount."""
        if type(transition) is not Transition:
            transition = _as_transition(transition)
        groups: list[list[Array]] = [[], [], []]
        try:
            for field, keys, size in self._dicts:
                if len(_at(transition[field], keys)) != size:
                    raise KeyError
            if not self._has_extras and transition.extras:
                raise KeyError
            for values, group in zip(groups, self._groups, strict=True):
                for field, keys, shape, dtype, name in group:
                    value = _at(transition[field], keys) if keys else transition[field]
                    values.append(cast(value, shape, dtype, name))
        except (KeyError, IndexError, TypeError):
            self._check_keys(transition)
            raise
        reward, discount = (
            _scalar(transition.reward, "reward"),
            _scalar(transition.discount, "discount"),
        )
        return groups[0], groups[1], groups[2], reward, discount

    def _check_keys(self, transition: Transition) -> None:
        fields = {**transition._asdict(), "extras": transition.extras or {}}
        given = nests.flatten(fields).keys() - {REWARD, DISCOUNT}
        check_paths(given, self._paths)


def fitted_slabs(store: EpisodeStore, layout: Layout) -> Sequence[Array]:
    """The episodes' rows in `layout`. Extras that it lacks are left out."""
    if store.layout == layout:
        return store.compact_slabs()
    given = {leaf.path: leaf for leaf in store.layout.leaves}
    wanted = [leaf.path for leaf in layout.leaves]
    check_paths([path for path in given if path[0] != "extras" or path in layout.columns], wanted)
    slabs, given_slabs = allocate(layout, store.num_rows), store.compact_slabs()
    for leaf in layout.leaves:
        theirs = given[leaf.path]
        if theirs.shape != leaf.shape or theirs.per_observation != leaf.per_observation:
            raise ValueError(f"{leaf.name!r} must be {leaf.describe()}, not {theirs.describe()}.")
        rows = store.layout.view(given_slabs, theirs)
        layout.view(slabs, leaf)[...] = cast(rows, rows.shape, leaf.dtype, leaf.name)
    return slabs


def _as_transition(value: Any) -> Transition:
    if not isinstance(value, tuple) or len(value) not in (5, 6):
        raise TypeError(f"Expected an rd.Transition, not a {type(value).__name__}.")
    transition = Transition(*value)
    if not isinstance(transition.extras, Mapping) and transition.extras not in ((), None):
        raise TypeError("A transition's extras must be a dict, or ().")
    return transition


def _next_path(path: Path) -> Path:
    if path[0] == "observation":
        return ("next_observation", *path[1:])
    return ("extras", f"next_{path[1]}", *path[2:])


def _children(paths: Sequence[Path]) -> dict[Path, set[str]]:
    children: dict[Path, set[str]] = {}
    for path in paths:
        for depth in range(1, len(path)):
            children.setdefault(path[:depth], set()).add(path[depth])
    return children


def _at(nest: Nest, keys: Path) -> Nest:
    for key in keys:
        nest = nest[key]
    return nest


def _scalar(value: Any, name: str) -> float:
    """As it will be stored, so that a discount that rounds to 0 counts as 0."""
    if type(value) in _SCALARS and (1e-30 < abs(value) < 1e30 or value == 0):
        return value  # type: ignore[no-any-return]
    array = as_array(value, name)
    if array.dtype == bool and name == "discount":
        warn_of_boolean_discount()
    return float(cast(array.reshape(()) if array.shape == (1,) else array, (), _FLOAT32, name))
