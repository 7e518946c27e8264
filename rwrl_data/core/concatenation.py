"""Sets of episodes as one, with a presence mask for each extra that only some have."""

from collections.abc import Sequence

import numpy as np

from rwrl_data.core.presence import mask_path
from rwrl_data.files.frames.frames import Frames
from rwrl_data.store.allocation import allocate
from rwrl_data.store.catalog import Catalog
from rwrl_data.store.fixed import EpisodeStore
from rwrl_data.store.layout import Layout, Leaf
from rwrl_data.support import nests
from rwrl_data.support.arrays import Array, blank


def concatenate(stores: Sequence[EpisodeStore]) -> EpisodeStore:
    """A copy of all their episodes, in order."""
    layout = _common_layout([store.layout for store in stores])
    slabs, start = allocate(layout, sum(store.num_rows for store in stores)), 0
    for store in stores:
        _copy_rows(store, layout, [slab[start : start + store.num_rows] for slab in slabs])
        start += store.num_rows
    frames = {
        path: [x for store in stores for x in _frames(store, path)] for path in layout.encoded
    }
    catalog = Catalog.of((entry for store in stores for entry in store.catalog.entries()), frames)
    numbers = [store.numbers for store in stores if store.numbers is not None]
    are_blocks = len(numbers) == len(stores)
    return EpisodeStore(layout, slabs, catalog, None, np.hstack(numbers) if are_blocks else None)


def _common_layout(layouts: Sequence[Layout]) -> Layout:
    leaves = {leaf.path: leaf for layout in reversed(layouts) for leaf in layout.leaves}
    required = [leaf for leaf in layouts[0].leaves if leaf.path[0] != "extras"]
    for number, layout in enumerate(layouts):
        expected = Layout([*required, *(leaves[leaf.path] for leaf in layout.under("extras"))])
        if difference := expected.difference(layout):
            which = "the second set" if len(layouts) == 2 else f"set {number}"
            raise ValueError(f"Can't join episodes: in {which}, {difference}.")
    masks = {mask_path(path) for path in leaves}
    for path in sorted(p for p in leaves if any(not layout.under(*p) for layout in layouts)):
        if path in masks and leaves[path].dtype == bool:
            continue  # A mask needs no mask.
        mask = Leaf(mask_path(path), (), np.dtype(bool), per_observation=False)
        if leaves.setdefault(mask.path, mask) != mask:
            raise ValueError(
                f"Can't join episodes: not every set has {nests.path_name(path)!r}, and the "
                f"name of its mask, {mask.name!r}, is taken. Rename one of them."
            )
    nests.unflatten(leaves.items())  # Refuses a name that is a value here and a dict there.
    encoded = {path: x for layout in reversed(layouts) for path, x in layout.encoded.items()}
    return Layout(leaves.values(), encoded)


def _frames(store: EpisodeStore, path: nests.Path) -> Sequence[Frames]:
    """A leaf that is encoded in any set stays so, since its pixels may not fit in memory."""
    if path in store.layout.encoded:
        return store.catalog.frames[path]
    return [Frames.of_pixels(store.episode(n)[0][path]) for n in range(len(store.catalog))]


def _copy_rows(store: EpisodeStore, layout: Layout, slabs: Sequence[Array]) -> None:
    own, catalog, given = store.layout, store.catalog, store.compact_slabs()
    if own.packed == layout.packed:
        for slab, rows in zip(slabs, given, strict=True):
            slab[...] = rows
        return
    present = {mask_path(path) for path in own.columns}
    for leaf in layout.packed:
        rows = layout.view(slabs, leaf)
        if leaf.path in own.columns:
            rows[...] = own.view(given, leaf)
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
