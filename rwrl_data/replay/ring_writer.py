"""Writing steps and episodes into a ring's lanes, and telling which of them belong together."""

from collections.abc import Sequence

import numpy as np

from rwrl_data.replay.ring import Ring
from rwrl_data.replay.step_fields import next_path
from rwrl_data.replay.step_parser import Steps
from rwrl_data.store.catalog import TERMINATED, Catalog
from rwrl_data.store.gather import Gather, Output
from rwrl_data.store.layout import Closing
from rwrl_data.store.packing import RowWriter
from rwrl_data.support.arrays import Array, blank, rows_differ

_STEP_ROW, _CLOSING_ROW = range(2)


class RingWriter:
    """Its caller has checked the values, holds the ring's lock, and is `uninterrupted`."""

    def __init__(self, ring: Ring) -> None:
        self._ring, layout = ring, ring.layout
        self._rows = RowWriter(layout)
        self._observed = [leaf for leaf in layout.leaves if leaf.per_observation]
        self._observed_paths = [leaf.path for leaf in self._observed]
        self._observations = Gather(
            (Output.of_leaf(layout, leaf, _STEP_ROW) for leaf in self._observed), layout.dtypes
        )
        # A step fills the rest of the row that has its observation, and closes the next row.
        given = [(x, _STEP_ROW, x.path) for x in layout.leaves if not x.per_observation]
        given += [(x, _CLOSING_ROW, next_path(x.path)) for x in self._observed]
        given += [(x, _CLOSING_ROW, x.path) for x in layout.leaves if x.closing is Closing.REPEATED]
        blanked = [leaf for leaf in layout.leaves if leaf.closing is Closing.BLANK]
        outputs = [Output.of_leaf(layout, leaf, row) for leaf, row, _ in given]
        outputs += [Output.of_leaf(layout, leaf, _CLOSING_ROW) for leaf in blanked]
        self._step = Gather(outputs, layout.dtypes)
        self._step_paths = [path for _, _, path in given]
        self._blanks = [np.full((ring.lanes, *x.shape), blank(x.dtype), x.dtype) for x in blanked]

    def add(self, steps: Steps) -> None:
        """One step in each of some lanes."""
        ring, lanes, values = self._ring, steps.envs, steps.values
        backend, rows = ring.backend, ring.heads.take(lanes)
        observed = [values[path] for path in self._observed_paths]
        if 0 in ring.is_open.tobytes() or not backend.equal(
            self._observations, ring.slabs, (rows,), observed
        ):
            self._begin_episodes(lanes, rows, observed)
        arrays = [values[path] for path in self._step_paths]
        arrays += self._blanks if len(rows) == ring.lanes else [x[lanes] for x in self._blanks]
        ring.append(lanes, rows, self._step, arrays)
        if steps.episode_infos:
            for lane, info in zip(lanes.tolist(), steps.episode_infos, strict=True):
                ring.update_info(lane, info)
        if steps.endings is not None:
            ring.end_episodes(lanes, steps.endings)

    def extend(
        self,
        lane: int,
        slabs: Sequence[Array],
        catalog: Catalog,
        number: int,
        skipped: int,
        may_go_on: bool,
    ) -> bool:
        """One of the catalog's episodes, less its first transitions. True if it joined another."""
        ring, row = self._ring, int(catalog.row_offsets[number]) + skipped
        count = int(catalog.transition_counts[number]) - skipped
        step = int(catalog.first_steps[number]) + skipped
        goes_on = may_go_on and bool(ring.is_open[lane]) and step == ring.next_step(lane)
        if goes_on:
            first = [ring.layout.view(slabs, leaf)[row : row + 1] for leaf in self._observed]
            goes_on = not self._changes(ring.heads[lane : lane + 1], first).any()
        if not goes_on:
            ring.begin_episode(lane, step)
        rows = ring.make_room(lane, count)
        for slab, given in zip(ring.slabs, slabs, strict=True):
            slab[rows] = given[row : row + count + 1]
        if not catalog.has_final_observation[number]:  # The last row may hold a step.
            self._rows.close(ring.slabs, rows[-2:-1], rows[-1:], np.ones(1, bool))
        ring.extend(lane, rows)
        is_terminated = ring.reward_slab[rows[-2], 1] == 0
        ring.end_episodes(lane, TERMINATED if is_terminated else int(catalog.endings[number]))
        return goes_on

    def _begin_episodes(self, lanes: Array, rows: Array, observed: Sequence[Array]) -> None:
        """In the lanes whose step doesn't start where an open episode has led."""
        ring = self._ring
        begins = ~ring.is_open.take(lanes)
        others = np.flatnonzero(~begins)
        starts = [values[others] for values in observed]
        if not ring.backend.equal(self._observations, ring.slabs, (rows[others],), starts):
            jumps, has_new_state = self._changes(rows[others], starts)
            begins[others[jumps]] = True
            # An observation has room for one policy state, so the episode is cut, and counts on.
            for lane in lanes[others[has_new_state & ~jumps]].tolist():
                ring.begin_episode(lane, ring.next_step(lane))
        for lane in lanes[begins].tolist():
            ring.begin_episode(lane, first_step=0)
        ring.backend.pack(self._observations, ring.slabs, (rows,), observed)

    def _changes(self, rows: Array, observed: Sequence[Array]) -> Array:
        """Two masks of the rows: the observation is another, and an aligned extra is."""
        changes = np.zeros((2, len(rows)), bool)
        held = self._ring.backend.gather(self._observations, self._ring.slabs, (rows,))
        for leaf, old, new in zip(self._observed, held, observed, strict=True):
            changes[int(leaf.path[0] == "extras")] |= rows_differ(old, new)
        return changes
