"""The figures that a normalizer is fitted by, from data that may be larger than memory."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rwrl_data.core.statistics import RunningStatistics
from rwrl_data.store.layout import Leaf, Names, as_names, select_paths
from rwrl_data.support import nests
from rwrl_data.support.arrays import TEXT, Array
from rwrl_data.support.errors import unknown_name, warn
from rwrl_data.support.nests import DELIMITER, Path
from rwrl_data.support.workers import Workers
from rwrl_data.transforms.measuring import Measured
from rwrl_data.transforms.scaling import LEAST_SPREAD

_MOST_SAMPLED_VALUES = 2**25
_JITTER_STEPS = 4  # Values this many floats apart differ only by rounding.
_FARTHEST, _MOST_CLIPPED = 1e4, 20


def _between(low: Array, high: Array) -> tuple[Array, Array]:
    return low / 2 + high / 2, high / 2 - low / 2


# Each gives what maps to 0, and the distance from there to what maps to 1.
METHODS: dict[str, Callable[[RunningStatistics], tuple[Array, Array]]] = {
    "standard": lambda x: (x.mean, x.std),
    "minmax": lambda x: _between(x.low, x.high),
    # The sum makes a value that isn't finite count, also if the sample lacks it.
    "quantile": lambda x: _between(*(x.quantiles((0.01, 0.99)) + (0 * x.low + 0 * x.high))),
}


class Fit(NamedTuple):
    """`bounds` has, for all leaves or none, the size to which each dimension is clipped."""

    figures: dict[Path, tuple[Array, Array]]
    untouched: list[Path]
    bounds: dict[Path, Array]


def fitted(
    data: Any,
    fields: Sequence[str],
    keys: Names | None,
    method: str,
    skip: Mapping[str, Any],
    clip: float,
    workers: Workers,
) -> Fit:
    sources = [
        Measured.of(x, workers) for x in (data if isinstance(data, list | tuple) else [data])
    ]
    chosen = [_chosen(source.leaves, fields, keys) for source in sources]
    if not sources:
        raise ValueError("The list of datasets is empty.")
    shapes, *others = ({leaf.path: leaf.shape for leaf in leaves} for leaves in chosen)
    for number, own in enumerate(others, 1):
        for path, _ in sorted(own.items() ^ shapes.items()):
            first, second = (list(x[path]) if path in x else "missing" for x in (shapes, own))
            raise ValueError(
                f"{nests.path_name(path)!r} is {first} in dataset 0, but {second} in dataset "
                f"{number}. Name their common leaves with keys=, or fit a normalizer to each."
            )
    skipped = _skipped(chosen[0], skip)
    rows, share = 0, 1.0
    if method == "quantile":
        rows = 2 * _MOST_SAMPLED_VALUES // max(sum(leaf.width for leaf in chosen[0]), 1) + 100
        sizes = (source.num_values(x) for source, x in zip(sources, chosen, strict=True))
        share = min(_MOST_SAMPLED_VALUES / max(sum(sizes), 1), 1)
    found = {
        path: RunningStatistics(shape, rows, share, has_moments=method == "standard")
        for path, shape in shapes.items()
    }
    for source, leaves in zip(sources, chosen, strict=True):
        source.measure({leaf: found[leaf.path] for leaf in leaves})
    figures, bounds = {}, {}
    for leaf in chosen[0]:
        is_skipped = skipped.get(leaf.path, np.zeros(leaf.shape, bool))
        with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
            centre, spread = _figures(leaf, found[leaf.path], method)
            is_scaled = (spread >= LEAST_SPREAD) & ~is_skipped
            _warn_of_poor_scales(
                leaf, found[leaf.path], centre, np.where(is_scaled, spread, np.inf), clip
            )
        figures[leaf.path] = np.where(is_skipped, 0.0, centre), np.where(is_skipped, 1.0, spread)
        bounds[leaf.path] = np.where(is_scaled, float(clip), np.inf)
    paths = {leaf.path for source in sources for leaf in source.leaves if leaf.path[0] in fields}
    return Fit(figures, sorted(paths - figures.keys()), bounds if clip else {})


def _chosen(leaves: Sequence[Leaf], fields: Sequence[str], keys: Names | None) -> list[Leaf]:
    """A field of which `keys` names no leaf is measured whole."""
    for field in set(fields) - {leaf.path[0] for leaf in leaves}:
        raise ValueError(f"The samples have no {field!r}. Say what to measure with fields=.")
    leaves = [leaf for leaf in leaves if leaf.path[0] in fields]
    if keys is not None:
        if not (names := as_names("keys", keys)):
            raise ValueError("keys= is empty. Name at least one leaf, or pass None for all.")
        named = {leaf for name in names for leaf in _named(leaves, name, "keys")}
        picked_from = {leaf.path[0] for leaf in named}
        leaves = [leaf for leaf in leaves if leaf in named or leaf.path[0] not in picked_from]
    return [leaf for leaf in leaves if leaf.dtype != TEXT]


def _named(leaves: Sequence[Leaf], name: str, option: str) -> list[Leaf]:
    """A name within the observation, within the action, or with its field: 'action:gripper'."""
    names: dict[str, list[Leaf]] = {}
    for prefix in ("observation", "action", None):
        within: dict[str, list[Leaf]] = {}
        for leaf in (x for x in leaves if prefix in (None, x.path[0])):
            path = leaf.path[1:] if prefix else leaf.path
            for depth in range(1, len(path) + 1):
                within.setdefault(nests.path_name(path[:depth]), []).append(leaf)
        names = within | names
    if name in names:
        return names[name]
    if name.partition(DELIMITER)[0] == "action" and "action" not in names:
        raise ValueError(f"{option}= names {name!r}, so pass fields=['observation', 'action'].")
    if "observation" not in names:
        raise ValueError(
            f"{option}= names {name!r}, which is no leaf of the action ({', '.join(names)}). The "
            "observation is not among the fields."
        )
    select_paths([leaf.path for leaf in leaves if leaf.path[0] == "observation"], name, option)
    raise unknown_name("key", name, names)


def _skipped(leaves: Sequence[Leaf], skip: Mapping[str, Any]) -> dict[Path, Array]:
    if not isinstance(skip, Mapping):
        raise TypeError(f"skip must be a dict such as {{'action': [6]}}, not {skip!r}.")
    masks: dict[Path, Array] = {}
    for name, dimensions in skip.items():
        leaf, *others = _named(leaves, name, "skip")
        if others:
            names = ", ".join(x.name for x in (leaf, *others))
            raise ValueError(f"skip= takes single leaves, and {name!r} has several: {names}.")
        mask = masks.setdefault(leaf.path, np.zeros(leaf.shape, bool))
        try:
            np.atleast_1d(mask)[..., list(np.atleast_1d(dimensions))] = True
        except IndexError:
            raise ValueError(
                f"skip= must give dimensions of the last axis of {leaf.name!r}, which is "
                f"{leaf.describe()}; not {dimensions!r}."
            ) from None
    return masks


def _figures(leaf: Leaf, found: RunningStatistics, method: str) -> tuple[Array, Array]:
    if not found.count:
        raise ValueError("There are no episodes to take a mean of.")
    centre, spread = METHODS[method](found)
    if leaf.dtype.kind == "f":
        jitter = _JITTER_STEPS * np.spacing(np.abs(centre).astype(leaf.dtype))
        spread = np.where(spread <= jitter / 2, 0, spread)
    return centre, spread


def _warn_of_poor_scales(
    leaf: Leaf, found: RunningStatistics, centre: Array, spread: Array, clip: float
) -> None:
    """`spread` is infinite in the dimensions that aren't scaled."""
    if leaf.dtype.itemsize == 8 and np.any(np.abs(centre) * np.finfo("f4").eps > spread / 100):
        warn(
            f"{leaf.name!r} varies too little for its size to survive float32, to which flat=True "
            "and JAX round it. With those, normalize the data first: normalizer(episodes)."
        )
    reach = np.asarray(np.maximum(found.high - centre, centre - found.low) / spread)
    is_far = np.isfinite(reach) & (reach > (_MOST_CLIPPED * clip if clip else _FARTHEST))
    if len(dimensions := np.flatnonzero(is_far)):
        warn(
            f"{leaf.name!r} hardly varies in the dimensions {dimensions[:10].tolist()}, but for a "
            f"few values, which map to as much as {reach.flat[dimensions].max():,.0f}"
            f"{', and so are lost to clipping' if clip else ''}. Unless those are glitches, pass "
            "method='minmax', or name the dimensions in skip=."
        )
