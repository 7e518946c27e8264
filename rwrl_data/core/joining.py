"""Two sets of episodes as one, with a presence mask for each extra that only one has."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from rwrl_data.core import nests
from rwrl_data.core.arrays import Array, blank
from rwrl_data.core.catalog import Catalog
from rwrl_data.core.layout import Layout, Leaf
from rwrl_data.core.packing import Packed
from rwrl_data.core.presence import mask_path

if TYPE_CHECKING:
    from rwrl_data.core.episodes import Episodes


def joined(first: "Episodes", second: "Episodes") -> Packed:
    """What `first + second` is made of."""
    layout = _common_layout(first.layout, second.layout)
    parts = zip(_widened(first, layout), _widened(second, layout), strict=True)
    catalog = Catalog.of(first.catalog.entries() + second.catalog.entries())
    return layout, [np.concatenate(pair) for pair in parts], catalog


def _common_layout(first: Layout, second: Layout) -> Layout:
    shared = first.columns.keys() & second.columns.keys()
    ours, theirs = (
        Layout(leaf for leaf in x.leaves if leaf.path[0] != "extras" or leaf.path in shared)
        for x in (first, second)
    )
    if difference := ours.difference(theirs):
        raise ValueError(f"Can't join episodes: in the second set, {difference}.")
    leaves = {leaf.path: leaf for leaf in (*first.leaves, *second.leaves)}
    masks = {mask_path(path) for path in leaves}
    for path in sorted(leaves.keys() - shared):
        if path in masks and leaves[path].dtype == bool:
            continue  # A mask needs no mask.
        mask = Leaf(mask_path(path), (), np.dtype(bool), per_observation=False)
        if leaves.setdefault(mask.path, mask) != mask:
            raise ValueError(
                f"Can't join episodes: only one set has {nests.path_name(path)!r}, and the "
                f"name of its mask, {mask.name!r}, is taken. Rename one of them."
            )
    nests.unflatten(leaves.items())  # Refuses a name that is a value here and a dict there.
    return Layout(leaves.values())


def _widened(episodes: "Episodes", layout: Layout) -> Sequence[Array]:
    own, catalog = episodes.layout, episodes.catalog
    if own == layout:
        return episodes.blocks
    blocks = layout.allocate(int(catalog.row_offsets[-1]))
    present = {mask_path(path) for path in own.columns}
    for leaf in layout.leaves:
        rows = layout.view(blocks, leaf)
        if leaf.path in own.columns:
            rows[...] = own.view(episodes.blocks, leaf)
        elif leaf.per_observation and not catalog.has_final_observation.all():
            raise ValueError(
                f"Can't join episodes: {leaf.name!r} has T + 1 rows, which episodes without "
                "their final observation can't hold."
            )
        else:
            rows[...] = blank(leaf.dtype)
            if leaf.dtype == bool and leaf.path in present:
                rows[...] = True
                rows[catalog.row_offsets[1:] - 1] = False
    return blocks
