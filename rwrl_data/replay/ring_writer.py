"""Writing steps and episodes into a ring's lanes."""

from collections.abc import Sequence

import numpy as np

from rwrl_data.replay.ring import Ring
from rwrl_data.replay.step_fields import Values, next_path
from rwrl_data.replay.tracker import EpisodeTracker, Steps
from rwrl_data.replay.vector_steps import WITHOUT_FINAL
from rwrl_data.store.catalog import TERMINATED, TRUNCATED, UNFINISHED, Catalog
from rwrl_data.store.gather import Gather, Output
from rwrl_data.store.layout import Closing
from rwrl_data.store.packing import RowWriter
from rwrl_data.support.arrays import Array, blank
from rwrl_data.support.interrupts import uninterrupted

_STEP_ROW, _CLOSING_ROW = range(2)


class RingWriter:
    """Its caller has checked the values, and holds the ring's lock."""

    def __init__(self, ring: Ring, tracker: EpisodeTracker) -> None:
        self._ring, self._tracker, layout = ring, tracker, ring.layout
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
        """Adds one step in each of some lanes, whole or not at all."""
        ring, tracker, (lanes, values, endings, resets, _, infos) = self._ring, self._tracker, steps
        observed = [values[path] for path in self._observed_paths]
        all_go_on = 0 not in tracker.is_open.tobytes() and ring.backend.equal(
            self._observations, ring.slabs, (ring.heads.take(lanes),), observed
        )
        if all_go_on and endings is resets is tracker.resetting is None and not infos:
            # The common case: one atomic append, so signals need not be put off.
            self._append(lanes, values)
            tracker.commit(steps)
            return
        with uninterrupted():
            if endings is not None and tracker.autoreset == WITHOUT_FINAL:
                lanes, values, endings, _, _, infos = self._without_truncated(steps, endings)
            if not all_go_on:
                self._begin_episodes(lanes, values)
            self._append(lanes, values)
            for lane, info in zip(lanes.tolist(), infos, strict=True) if infos else ():
                ring.update_info(lane, info)
            if endings is not None:
                ring.end_episodes(lanes, endings)
            tracker.commit(steps)

    def extend(
        self,
        lane: int,
        slabs: Sequence[Array],
        catalog: Catalog,
        number: int,
        skipped: int,
        may_go_on: bool,
    ) -> bool:
        """Adds episode `number`, less `skipped` transitions. True if it continued an open one."""
        ring, row = self._ring, int(catalog.row_offsets[number]) + skipped
        count = int(catalog.transition_counts[number]) - skipped
        step = int(catalog.first_steps[number]) + skipped
        was_open = bool(self._tracker.is_open[lane])
        goes_on = may_go_on and was_open and step == ring.next_step(lane)
        if goes_on:
            first = {x.path: ring.layout.view(slabs, x)[row : row + 1] for x in self._observed}
            latest = self._observations_at(ring.heads[lane : lane + 1])
            goes_on = not np.any(self._tracker.open_episodes(np.array([lane]), latest, first))
        if not goes_on:
            ring.begin_episode(lane, step, was_open)
        rows = ring.make_room(lane, count)
        for slab, given in zip(ring.slabs, slabs, strict=True):
            slab[rows] = given[row : row + count + 1]
        if not catalog.has_final_observation[number]:  # The last row may hold a step.
            self._rows.close(ring.slabs, rows[-2:-1], rows[-1:], np.ones(1, bool))
        ring.extend(lane, rows)
        is_terminated = ring.reward_slab[rows[-2], 1] == 0
        ending = TERMINATED if is_terminated else int(catalog.endings[number])
        ring.end_episodes(lane, ending)
        self._tracker.is_open[lane] = ending == UNFINISHED
        return goes_on

    def _append(self, lanes: Array, values: Values) -> None:
        arrays = [values[path] for path in self._step_paths]
        is_all = len(lanes) == self._ring.lanes
        arrays += self._blanks if is_all else [x[lanes] for x in self._blanks]
        self._ring.append(lanes, self._step, arrays)

    def _begin_episodes(self, lanes: Array, values: Values) -> None:
        """In the lanes whose step doesn't start where an open episode has led."""
        ring, were_open = self._ring, self._tracker.is_open.copy()
        rows, observed = ring.heads.take(lanes), [values[path] for path in self._observed_paths]
        # The usual cause is an episode that has ended. The other lanes then need no closer look.
        others = np.flatnonzero(self._tracker.is_open.take(lanes))
        starts = [leaf[others] for leaf in observed]
        go_on = ring.backend.equal(self._observations, ring.slabs, (rows[others],), starts)
        latest = {} if go_on else self._observations_at(rows)
        begins, is_cut = self._tracker.open_episodes(lanes, latest, values)
        for lane in lanes[is_cut].tolist():
            ring.begin_episode(lane, ring.next_step(lane), interrupts=True)
        for lane in lanes[begins].tolist():
            ring.begin_episode(lane, 0, were_open.item(lane))
        ring.backend.pack(self._observations, ring.slabs, (rows,), observed)

    def _without_truncated(self, steps: Steps, endings: Array) -> Steps:
        """Drops truncated steps, which lack a next observation, and ends their episodes."""
        is_truncated = endings == TRUNCATED
        lanes, rows = steps.envs[is_truncated], np.flatnonzero(~is_truncated)
        self._ring.end_episodes(lanes[self._tracker.is_open[lanes]], TRUNCATED)
        for lane, info in zip(steps.envs.tolist(), steps.episode_infos, strict=False):
            if lane in lanes and self._tracker.is_open[lane]:
                self._ring.update_info(lane, info)
        values = {path: x[rows] for path, x in steps.values.items()}
        infos = [steps.episode_infos[row] for row in rows.tolist()] if steps.episode_infos else ()
        return Steps(steps.envs[rows], values, endings[rows], None, (), infos)

    def _observations_at(self, rows: Array) -> Values:
        held = self._ring.backend.gather(self._observations, self._ring.slabs, (rows,))
        return dict(zip(self._observed_paths, held, strict=True))
