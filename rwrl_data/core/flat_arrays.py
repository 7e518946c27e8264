"""Episodes from arrays with one row for each transition, and back."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rwrl_data.core.episode import copy_info
from rwrl_data.core.objectives import is_vector_reward, vector_reward_advice, with_weighted_reward
from rwrl_data.core.presence import stack_infos
from rwrl_data.store.catalog import ENDINGS, TERMINATED, TRUNCATED, UNFINISHED, Entry
from rwrl_data.store.fixed import EpisodeStore
from rwrl_data.store.layout import DISCOUNT, REWARD, Layout, Leaf
from rwrl_data.store.packing import Packer
from rwrl_data.support import nests
from rwrl_data.support.arrays import Array, cast, rows_differ
from rwrl_data.support.errors import counted
from rwrl_data.support.nests import Nest, Path, check_paths, common_length, leaves_of_dict

Infos = Sequence[Mapping[str, Any]]


def pack(
    observation: Nest,
    action: Nest,
    reward: Any,
    next_observation: Nest,
    absorbing: Any,
    last: Any,
    extras: Mapping[str, Nest] | Infos | None,
    next_extras: Mapping[str, Nest] | None,
    info: Infos | None,
    reward_weights: tuple[float, ...] | None = None,
) -> EpisodeStore:
    """See `Episodes.from_arrays`."""
    required = {
        "observation": observation,
        "action": action,
        "reward": reward,
        "next_observation": next_observation,
        "absorbing": absorbing,
        "last": last,
    }
    for name, nest in required.items():
        if not nests.flatten(nest, (name,)):
            raise ValueError(f"{name!r} is an empty dict; it needs at least one array.")
    optional = {
        "extras": _extras(extras),
        "next_extras": {} if next_extras is None else next_extras,
    }
    columns = leaves_of_dict(required | optional, "The data")
    if not common_length(columns):
        raise ValueError("The arrays have no rows; an episode has at least one step.")
    if reward_weights:
        columns = with_weighted_reward(columns, reward_weights)
    rewards = _take_scalars(columns, "reward", np.float32)
    terminal, ended = (_take_scalars(columns, name, bool) for name in ("absorbing", "last"))
    following = _take_following(columns)

    closes = terminal | ended
    closes[-1] = True
    for path, array in following.items():
        closes[:-1] |= rows_differ(array[:-1], columns[path][1:])
    ends = np.flatnonzero(closes)
    endings = np.select([terminal[ends], ended[ends]], [TERMINATED, TRUNCATED], UNFINISHED)
    facts = np.diff(ends, prepend=-1).tolist(), endings.tolist(), _episode_infos(info, len(ends))
    entries = [Entry(n, ENDINGS[ending], info=x) for n, ending, x in zip(*facts, strict=True)]

    columns |= {REWARD: rewards, DISCOUNT: (~terminal).astype(np.float32)}
    layout = Layout(Leaf(p, x.shape[1:], x.dtype, p in following) for p, x in columns.items())
    packer = Packer(layout, len(closes) + len(ends))
    packer.append_steps(columns, entries, {path: x[ends] for path, x in following.items()})
    return packer.finish()


def unpack(store: EpisodeStore) -> dict[str, Nest]:
    """See `Episodes.to_arrays`."""
    store = store.decoded(store.layout.leaves)
    catalog, layout = store.catalog, store.layout
    rows = store.positions(np.arange(store.num_transitions)).rows
    columns = {}
    for leaf in layout.leaves:
        if leaf.path != DISCOUNT:
            columns[leaf.path] = store.values_at(leaf, rows)
        if leaf.per_observation:
            columns[(f"next_{leaf.path[0]}", *leaf.path[1:])] = store.values_at(leaf, rows + 1)
    held = catalog.transition_counts > 0
    ends, endings = catalog.transition_offsets[1:][held] - 1, catalog.endings[held]
    absorbing, last = np.zeros(len(rows), bool), np.zeros(len(rows), bool)
    absorbing[ends] = endings == TERMINATED
    # Code that cuts at `last` must never run on into another episode.
    last[ends] = (endings != UNFINISHED) | (ends < len(rows) - 1)
    return {**nests.unflatten(columns.items()), "absorbing": absorbing, "last": last}


def _extras(extras: Mapping[str, Nest] | Infos | None) -> Mapping[str, Nest]:
    if extras is None or isinstance(extras, Mapping):
        return extras or {}
    if not all(isinstance(item, Mapping) for item in extras):
        raise TypeError("extras must be a dict of arrays, or a list with a dict for each row.")
    return stack_infos(extras)


def _take_scalars(columns: dict[Path, Array], name: str, dtype: Any) -> Array:
    array = columns.pop((name,), None)
    if array is None or array.shape[1:] not in ((), (1,)):
        found = "a dict" if array is None else list(array.shape)
        advice = ""
        if name == "reward" and array is not None and is_vector_reward(array.shape):
            advice = f" {vector_reward_advice(array.shape[1])}"
        raise ValueError(f"{name!r} must have the shape [N] or [N, 1], not {found}.{advice}")
    return cast(array.reshape(-1), (len(array),), np.dtype(dtype), name)


def _take_following(columns: dict[Path, Array]) -> dict[Path, Array]:
    """Removes the `next_` leaves, and returns them by the path of the leaf that each follows."""
    given = {path: columns.pop(path) for path in list(columns) if path[0].startswith("next_")}
    aligned = {("observation",)} | {("extras", *p[1:2]) for p in given if p[0] == "next_extras"}
    own = {(f"next_{p[0]}", *p[1:]): p for p in columns if p[:1] in aligned or p[:2] in aligned}
    check_paths(given, own)
    return {
        path: cast(given[key], columns[path].shape, columns[path].dtype, nests.path_name(key))
        for key, path in own.items()
    }


def _episode_infos(info: Infos | None, count: int) -> tuple[dict[str, Any], ...]:
    listed = [{}] * count if info is None else list(info)
    if not all(isinstance(item, Mapping) for item in listed):
        raise TypeError("info must be a list with a dict for each episode.")
    if len(listed) != count:
        raise ValueError(
            f"info has {counted(len(listed), 'item')}, but the rows make "
            f"{counted(count, 'episode')}. One ends at `absorbing`, at `last`, at the final row, "
            "and where the next observation isn't the next row's observation."
        )
    return tuple(copy_info(item) for item in listed)
