"""Whole episodes on their way into a buffer: their lanes, what survives of them, their rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rwrl_data.replay.ring import Ring
from rwrl_data.replay.saved_buffer import APART
from rwrl_data.replay.step_parser import ENVIRONMENT
from rwrl_data.store.allocation import allocate
from rwrl_data.store.catalog import UNFINISHED, Catalog
from rwrl_data.store.fixed import EpisodeStore
from rwrl_data.store.layout import Layout
from rwrl_data.support.arrays import Array, cast
from rwrl_data.support.nests import check_paths


def environment_of(info: Mapping[str, Any]) -> int | None:
    environment = info.get(ENVIRONMENT)
    is_number = isinstance(environment, int | np.integer) and not isinstance(environment, bool)
    return int(environment) if is_number else None  # type: ignore[arg-type]


def lanes_of(
    catalog: Catalog, ring: Ring, is_open: Array, last_lane: int, environments: int
) -> Array:
    """Each episode's lane. The first `environments` lanes are known to have an environment.

    - An episode whose info names an environment goes to that environment's lane.
    - Otherwise a later piece of an episode follows the piece before it.
    - Any other goes to the emptiest lane, if possible one with no open episode. So does a whole
      episode whose own lane is missing, or is full while other lanes have no environment.
    """
    lanes, added, is_open = np.empty(len(catalog), np.int64), ring.added.copy(), is_open.copy()
    for number, info in enumerate(catalog.info):
        lane, count = environment_of(info), catalog.transition_counts[number]
        is_later = catalog.first_steps[number] > 0
        has_ended = catalog.endings[number] != UNFINISHED
        emptiest = int(np.lexsort((added, is_open))[0])
        if lane is None:
            lane = last_lane if is_later else emptiest
        elif has_ended and not is_later and APART not in info:
            is_full = not 0 <= lane < ring.lanes or added[lane] + count > ring.capacities[lane]
            lane = emptiest if is_full and (environments != ring.lanes or lane < 0) else lane
        elif not 0 <= lane < ring.lanes:
            raise ValueError(
                f"Episode {number} is a piece from environment {lane}, but the buffer has "
                f"num_envs={ring.lanes}. Give it as many as the collector has."
            )
        lanes[number] = last_lane = lane
        added[lane], is_open[lane] = added[lane] + count, not has_ended
    return lanes


def evicted_at_once(counts: Array, lanes: Array, capacities: Array) -> Array:
    """How many of each episode's transitions the later ones of this same call would evict."""
    evicted = np.zeros_like(counts)
    for lane in np.flatnonzero(np.bincount(lanes, counts, len(capacities)) > capacities):
        own = counts[lanes == lane]
        evicted[lanes == lane] = np.clip(own[::-1].cumsum()[::-1] - capacities[lane], 0, own)
    return evicted


def fitted_slabs(store: EpisodeStore, layout: Layout) -> Sequence[Array]:
    """The episodes' rows in `layout`. Extras that it lacks are left out."""
    if store.layout.packed == layout.packed:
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
