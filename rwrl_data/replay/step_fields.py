"""Checking and casting the values of a step, before anything is written."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rwrl_data.core.episode import warn_of_boolean_discount
from rwrl_data.core.objectives import vector_reward_advice
from rwrl_data.core.samples import Transition
from rwrl_data.store.layout import DISCOUNT, REWARD, Leaf
from rwrl_data.support import nests
from rwrl_data.support.arrays import TEXT, Array, as_array, cast
from rwrl_data.support.nests import Nest, Path, check_paths

Values = dict[Path, Array]  # By their paths in a `Transition`, with a row for each environment.
_Shape = tuple[int, ...]

FLOAT32, _BOOL = np.dtype(np.float32), np.dtype(bool)
PLAIN_NUMBERS = frozenset({float, int, np.float32, np.float64})


def leaves_of(example: Transition, leading_axes: int = 0) -> list[Leaf]:
    """The leaves that store such steps. An extra `x` beside `next_x` goes with observations."""
    extras = dict(example.extras or {})
    aligned = {name for name in extras if f"next_{name}" in extras}
    stored = {name: x for name, x in extras.items() if name not in {f"next_{n}" for n in aligned}}
    fields = {"observation": example.observation, "action": example.action, "extras": stored}
    leaves = [Leaf(path, (), FLOAT32, per_observation=False) for path in (REWARD, DISCOUNT)]
    for path, value in nests.flatten(fields).items():
        array = as_array(value, nests.path_name(path))
        per_observation = path[0] == "observation" or (path[0] == "extras" and path[1] in aligned)
        leaves.append(Leaf(path, array.shape[leading_axes:], array.dtype, per_observation))
    for field in {"observation", "action"} - {leaf.path[0] for leaf in leaves}:
        raise ValueError(f"{field!r} is an empty dict; it needs at least one array.")
    return leaves


def as_transition(value: Any) -> Transition:
    if not isinstance(value, tuple) or len(value) not in (5, 6):
        raise TypeError(f"Expected an rd.Transition, not a {type(value).__name__}.")
    transition = Transition(*value)
    if not isinstance(transition.extras, Mapping) and transition.extras not in ((), None):
        raise TypeError("A transition's extras must be a dict, or ().")
    return transition


def next_path(path: Path) -> Path:
    """Where a transition has the next value of a leaf that is aligned with observations."""
    if path[0] == "observation":
        return ("next_observation", *path[1:])
    return ("extras", f"next_{path[1]}", *path[2:])


def by_given_path(leaves: Iterable[Leaf]) -> dict[Path, Leaf]:
    """The leaf of each value in a transition. Those aligned with observations have two."""
    found = {}
    for leaf in leaves:
        found[leaf.path] = leaf
        if leaf.per_observation:
            found[next_path(leaf.path)] = leaf
    return found


class Field:
    """One argument of a step, such as the observation: the leaves under `prefix`.

    Args:
        leading: the axes before a leaf's own: time in a rollout, then any environments.
    """

    def __init__(
        self,
        name: str,
        prefix: Path,
        leaves: Mapping[Path, Leaf],
        leading: _Shape,
        is_rollout: bool = False,
    ) -> None:
        self._name, self._leading, self._is_rollout = name, leading, is_rollout
        count, depth = math.prod(leading), len(prefix)
        # NumPy's own instance of each dtype, which `fit` compares by identity.
        self._leaves = [
            (
                path[depth:],
                path,
                leading + leaf.shape,
                (count, *leaf.shape),
                np.dtype(leaf.dtype.str),
            )
            for path, leaf in leaves.items()
            if path[:depth] == prefix
        ]
        self._dicts = _dict_sizes([keys for keys, *_ in self._leaves])
        self._has_text = any(dtype == TEXT for *_, dtype in self._leaves)

    def fit(self, nest: Nest, envs: Array | None, values: Values) -> None:
        """Checks `nest`, and puts its rows for `envs` (None: all) into `values`, uncopied."""
        try:
            if not self._leaves and nest is not None:
                raise KeyError
            for keys, size in self._dicts:
                if len(value_at(nest, keys)) != size:
                    raise KeyError
            for keys, path, shape, rows, dtype in self._leaves:
                value = value_at(nest, keys) if keys else nest
                if (
                    type(value) is not np.ndarray
                    or value.dtype is not dtype
                    or value.shape != shape
                    or envs is not None
                    or self._has_text
                ):
                    values[path] = self._cast(value, keys, shape, rows, dtype, envs)
                else:
                    values[path] = value if shape == rows else value.reshape(rows)
        except (KeyError, IndexError, TypeError):
            given = {} if nest is None else nests.flatten(nest, (self._name,))
            check_paths(given, [(self._name, *keys) for keys, *_ in self._leaves])
            if self._leaves:  # Otherwise it was an empty dict.
                raise

    def _cast(
        self, value: Any, keys: Path, shape: _Shape, as_rows: _Shape, dtype: Any, envs: Array | None
    ) -> Array:
        name = nests.path_name((self._name, *keys))
        if not self._leading:
            return cast(value, shape, dtype, name)[None][: 1 if envs is None else len(envs)]
        if isinstance(value, tuple):  # As an array, its first axis would pass for environments.
            raise TypeError(f"{name!r} is a tuple. Pass an array, or a dict of arrays.")
        array = as_array(value, name)
        if self._is_rollout and array.shape != shape:
            raise wrong_rollout_shape(name, array.shape, self._leading, shape[len(self._leading) :])
        rows = cast(array, shape, array.dtype, name).reshape(as_rows)
        if envs is not None:  # Only the active rows must fit: the others may hold anything.
            rows = rows.take(envs, 0)
        return cast(rows, rows.shape, dtype, name)


def wrong_rollout_shape(name: str, found: _Shape, leading: _Shape, own: _Shape) -> ValueError:
    axes = ", ".join(["time", "environments"][: len(leading)] + ["..."] * bool(own))
    advice = "Give every value as many time steps as the observation has."
    if name == "reward" and not own and found[:-1] == leading:
        advice = vector_reward_advice(found[-1])
    elif found[: len(leading)] == leading:
        advice = "After those first axes, give it the shape that it has in a single step."
    elif found[:2] == leading[::-1]:
        advice = "If its axes are [environments, time], pass x.swapaxes(0, 1)."
    return ValueError(
        f"{name!r} must have the shape {[*leading, *own]}, which is [{axes}], not {list(found)}. "
        + advice
    )


def floats(value: Any, name: str, count: int, envs: Array | None) -> Array:
    """The rewards or discounts of `envs`, as they will be stored, from a value for all `count`."""
    if envs is None:
        if type(value) is np.ndarray and value.dtype is FLOAT32 and value.shape == (count,):
            return value
        if count == 1 and type(value) in PLAIN_NUMBERS and abs(value) < 1e30:
            return np.array((value,), FLOAT32)
    array = scalars(value, name, count)
    if array.dtype == bool and name == "discount":
        warn_of_boolean_discount()
    rows = array if envs is None else array[envs]
    return cast(rows, rows.shape, FLOAT32, name)


def flags(value: Any, name: str, count: int) -> Array:
    """`count` booleans. One bool stands for all."""
    if type(value) is np.ndarray and value.dtype is _BOOL and value.shape == (count,):
        return value
    if isinstance(value, bool | np.bool_):
        return np.full(count, value)
    return cast(scalars(value, name, count), (count,), _BOOL, name)


def value_at(nest: Nest, keys: Path) -> Nest:
    for key in keys:
        nest = nest[key]
    return nest


def scalars(value: Any, name: str, count: int) -> Array:
    """[count], from that shape or [count, 1], or from a single value if `count` is 1."""
    array = as_array(value, name)
    if array.shape not in ((count,), (count, 1)) and (count, array.ndim) != (1, 0):
        wanted = "[], a single value" if count == 1 else f"[{count}]"
        message = f"{name!r} must have the shape {wanted}, not {list(array.shape)}."
        if name == "reward" and (array.shape[:-1] == (count,) or count == array.ndim == 1):
            message += f" {vector_reward_advice(array.shape[-1])}"
        raise ValueError(message)
    return array.reshape(count)


def _dict_sizes(paths: Sequence[Path]) -> list[tuple[Path, int]]:
    children: dict[Path, set[str]] = {}
    for path in paths:
        for depth in range(len(path)):
            children.setdefault(path[:depth], set()).add(path[depth])
    return [(prefix, len(keys)) for prefix, keys in children.items()]
