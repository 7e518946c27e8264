"""Writing steps and episodes into a ring's lanes."""

from collections.abc import Sequence

import numpy as np

from rwrl_data.replay.ring import Ring
from rwrl_data.replay.step_fields import Values, next_path
from rwrl_data.replay.tracker import EpisodeTracker, Steps
from rwrl_data.replay.vector_steps import WITHOUT_FINAL
from rwrl_data.store.backend import PAUSES, SKIPPED, Queues
from rwrl_data.store.catalog import TERMINATED, TRUNCATED, UNFINISHED, Catalog
from rwrl_data.store.gather import Gather, Output
from rwrl_data.store.layout import Closing
from rwrl_data.store.packing import RowWriter
from rwrl_data.support.arrays import Array, blank, offsets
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
        given = [(x, _CLOSING_ROW, next_path(x.path)) for x in self._observed]
        given += [(x, _STEP_ROW, x.path) for x in layout.leaves if not x.per_observation]
        given += [(x, _CLOSING_ROW, x.path) for x in layout.leaves if x.closing is Closing.REPEATED]
        blanked = [leaf for leaf in layout.leaves if leaf.closing is Closing.BLANK]
        outputs = [Output.of_leaf(layout, leaf, row) for leaf, row, _ in given]
        outputs += [Output.of_leaf(layout, leaf, _CLOSING_ROW) for leaf in blanked]
        self._step = Gather(outputs, layout.dtypes)
        self._step_paths = [path for _, _, path in given]
        self._blanks = [np.full((ring.lanes, *x.shape), blank(x.dtype), x.dtype) for x in blanked]
        # A rollout's step writes its observation too.
        self._rollout = Gather([*self._observations.outputs, *outputs], layout.dtypes)
        self._rollout_paths = self._observed_paths + self._step_paths
        self._rollout_blanks = self._blanks
        self._full_order = np.empty(0, np.int64), np.empty(0, np.int64)  # With its bounds.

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

    def add_rollout(self, steps: Steps, length: int) -> None:
        """`add` for each of `length` time steps. `steps.envs` are time·lanes + lane.

        The backend adds each lane's steps until an episode ends or breaks. This loop then closes
        that episode, and begins the next.
        """
        ring, is_open, (_, values, endings, _, _, infos) = self._ring, self._tracker.is_open, steps
        arrays, queues = self._rollout_arrays(steps), self._queues(steps, length)
        order, _, firsts, _, is_fresh = queues
        with uninterrupted():
            stopped = (~is_open).nonzero()[0].tolist()
            while True:
                for lane in stopped:
                    if not is_open[lane]:
                        self._begin_queued_episode(lane, queues)
                stopped, broken = ring.append_queued(
                    queues, self._rollout, len(self._observed), arrays
                )
                for lane in stopped:
                    row = order.item(firsts.item(lane) - 1)
                    if infos:
                        ring.update_info(lane, infos[row])
                    if endings is not None and (ending := endings.item(row)) != UNFINISHED:
                        ring.end_episodes(lane, ending)
                        is_open[lane] = False
                if broken:
                    rows = order[firsts[broken]]
                    starts = {path: values[path][rows] for path in self._observed_paths}
                    self._begin_episodes(np.array(broken), starts)
                    is_fresh[broken] = True
                elif not stopped:
                    break
            self._tracker.commit_rollout(steps, length)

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

    def _rollout_arrays(self, steps: Steps) -> list[Array]:
        count, given = len(steps.envs), [steps.values[path] for path in self._rollout_paths]
        if len(self._rollout_blanks[0]) != count:
            self._rollout_blanks = [x[:1].repeat(count, 0) for x in self._blanks]
        return given + self._rollout_blanks

    def _queues(self, steps: Steps, length: int) -> Queues:
        """The rollout's steps by lane. Those that end an episode or add to its info pause."""
        count, lanes, endings = len(steps.envs), self._ring.lanes, steps.endings
        if count < length * lanes:
            of_step = (steps.envs % lanes).astype(np.min_scalar_type(lanes))  # For a radix sort.
            order = of_step.argsort(kind="stable")
            bounds = offsets(np.bincount(of_step, minlength=lanes))
        else:
            if len(self._full_order[0]) != count:
                order = np.arange(count).reshape(length, lanes).T.ravel()
                self._full_order = order, np.arange(lanes + 1) * length
            order, bounds = self._full_order
        roles = np.zeros(count, np.uint8) if endings is None else (endings != UNFINISHED).view("u1")
        if steps.episode_infos:
            roles[np.array([bool(x) for x in steps.episode_infos])] = PAUSES
        if endings is not None and self._tracker.autoreset == WITHOUT_FINAL:
            roles[endings == TRUNCATED] = SKIPPED
        return Queues(order, roles, bounds[:-1].copy(), bounds[1:], np.zeros(lanes, bool))

    def _begin_queued_episode(self, lane: int, queues: Queues) -> None:
        """In a lane with no open episode, if a step waits that is to be stored."""
        order, roles, firsts, stops, is_fresh = queues
        for at in range(firsts.item(lane), stops.item(lane)):
            if roles.item(order.item(at)) != SKIPPED:
                self._ring.begin_episode(lane, 0, interrupts=False)
                self._tracker.is_open[lane] = is_fresh[lane] = True
                return
            firsts[lane] = at + 1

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
