"""Gymnasium's spaces as Minari writes them in JSON."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rwrl_data.store.layout import Leaf
from rwrl_data.support.arrays import TEXT
from rwrl_data.support.json_values import parse_json
from rwrl_data.support.nests import Path


class Space(NamedTuple):
    """A space that has no parts. `path` is that of its leaf."""

    path: Path
    shape: tuple[int, ...]
    may_be_image: bool  # Minari 0.5.3 stores any such array as JPEG.
    is_narrow: bool  # It may be an image, but its values stay below 255.


def parse_spaces(text: str, name: str, stored: str, field: str) -> dict[Path, Space]:
    """The leaf spaces by their stored paths. HDF5 and Arrow name a tuple's items differently."""
    return dict(_leaves(parse_json(text.encode(), name), [(stored,), (stored,)], (field,)))


def item_name(number: int, count: int) -> str:
    """The key of a tuple's item. Keys are padded, so that they sort in the tuple's order."""
    return f"{number:0{len(str(count - 1))}}"


def _leaves(space: Any, stored: list[Path], path: Path) -> Iterator[tuple[Path, Space]]:
    kind, (in_hdf5, in_arrow) = space["type"], stored
    if kind == "Dict":
        for key, part in space["subspaces"].items():
            yield from _leaves(part, [(*in_hdf5, *key.split("/")), (*in_arrow, key)], (*path, key))
    elif kind == "Tuple":
        for number, part in enumerate(parts := space["subspaces"]):
            places = [(*in_hdf5, f"_index_{number}"), (*in_arrow, str(number))]
            yield from _leaves(part, places, (*path, item_name(number, len(parts))))
    else:
        shape = _shape(space)
        may_be_image = kind == "Box" and space["dtype"] == "uint8" and len(shape) in (2, 3)
        is_narrow = may_be_image and bool(np.min(space["high"], initial=255) < 255)
        yield from ((place, Space(path, shape, may_be_image, is_narrow)) for place in stored)


def _shape(space: Mapping[str, Any]) -> tuple[int, ...]:
    match space["type"]:
        case "Box":
            return tuple(space["shape"])
        case "MultiDiscrete":
            return tuple(np.shape(space["nvec"]))
        case "MultiBinary":
            return tuple(np.ravel(space["n"]).tolist())
    return ()


def is_image(shape: tuple[int, ...], dtype: Any) -> bool:
    """Whether Minari takes a `Box` of this dtype's full range for an image."""
    return dtype == np.uint8 and len(shape) in (2, 3) and min(shape[:2]) >= 32


def leaf_space(leaf: Leaf, longest_text: int, characters: str) -> dict[str, Any]:
    """The widest space of the leaf's shape and dtype, since episodes don't tell their bounds."""
    if leaf.dtype == TEXT:
        return {"type": "Text", "min_length": 0, "max_length": longest_text, "charset": characters}
    bounds: tuple[float, float] = (-np.inf, np.inf) if leaf.dtype.kind == "f" else (0, 1)
    if leaf.dtype.kind in "iu":
        bounds = np.iinfo(leaf.dtype).min, np.iinfo(leaf.dtype).max
    low, high = (np.full(leaf.shape, bound, leaf.dtype).tolist() for bound in bounds)
    return {"type": "Box", "dtype": leaf.dtype.name, "shape": leaf.shape, "low": low, "high": high}


def serialize_spaces(leaves: Mapping[Path, dict[str, Any]]) -> str:
    """From the spaces by their paths within the observation or the action."""
    if () in leaves:
        return json.dumps(leaves[()])
    root: dict[str, Any] = {"type": "Dict", "subspaces": {}}
    for path, space in leaves.items():
        parent = root
        for key in path[:-1]:
            parent = parent["subspaces"].setdefault(key, {"type": "Dict", "subspaces": {}})
        parent["subspaces"][path[-1]] = space
    return json.dumps(root)
