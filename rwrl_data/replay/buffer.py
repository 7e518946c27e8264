"""`ReplayBuffer`."""

import copy
import dataclasses
import time
from typing import Any

import numpy as np

from rwrl_data.core.episodes import Episodes, episode_store, no_episodes
from rwrl_data.core.objectives import OBJECTIVES, RewardWeights, checked_reward_weights
from rwrl_data.core.samples import Transition
from rwrl_data.datasets.dataset import Dataset
from rwrl_data.files.locations import PathLike
from rwrl_data.formats.reader import PIECE_BYTES
from rwrl_data.replay import extending, rollouts, saved_buffer, vector_rewards
from rwrl_data.replay.ring import Ring
from rwrl_data.replay.ring_writer import RingWriter
from rwrl_data.replay.saved_buffer import APART, OWN_INFO, Settings
from rwrl_data.replay.step_fields import as_transition, by_given_path, leaves_of
from rwrl_data.replay.step_infos import POLICY_STATE, stored_columns
from rwrl_data.replay.step_parser import ENVIRONMENT, StepOptions, StepParser
from rwrl_data.replay.tracker import EpisodeTracker
from rwrl_data.replay.vector_rewards import Weights
from rwrl_data.replay.vector_steps import DISABLED
from rwrl_data.store.fixed import EpisodeStore
from rwrl_data.store.layout import Layout
from rwrl_data.store.store import Source
from rwrl_data.support.arguments import whole_number
from rwrl_data.support.arrays import cast
from rwrl_data.support.errors import warn
from rwrl_data.support.interrupts import uninterrupted
from rwrl_data.support.nests import Nest
from rwrl_data.support.threads import Lock
from rwrl_data.views.keys import Rng
from rwrl_data.views.options import extra_name
from rwrl_data.views.steps import transitions

_TURN_SECONDS = 0.001


class ReplayBuffer(Source):
    """The newest `capacity` transitions of one environment or many, each observation stored once.

    It is a source for `transitions` and `windows`, whose views see a step as soon as it is added.
    Any threads may add, sample and save at once.

    Args:
        example_transition: an unbatched `Transition` that gives the shapes and dtypes; it is not
            added. Extras named `x` and `next_x` are stored once too. `Episodes` in its place
            give the spec and the first content.
        capacity: in transitions.
        num_envs: the number of parallel environments, which every value of a step then has as its
            first axis. Each has a *lane* with an equal share of the capacity.
        autoreset: how the environments reset themselves: 'next_step', 'same_step',
            'same_step_without_final' or 'disabled'. Pass a vector environment itself, and it tells.
        reward_weights: for a vector reward, a weight for each objective. The vector is stored as
            the extra `objectives`, and the reward is its weighted sum, also for added episodes.

    Attributes:
        metadata: a dict that is saved with the buffer.

    Example:
        >>> step = rd.Transition(np.float32([0]), 0, 1.0, 1.0, np.float32([1]))
        >>> buffer = rd.ReplayBuffer(step, capacity=100)
        >>> buffer.add(step)
        >>> buffer
        ReplayBuffer(1 of 100 transitions)
    """

    _store: Ring
    _rollouts: rollouts.RolloutParser | None

    def __init__(
        self,
        example_transition: Transition | Episodes,
        capacity: int,
        *,
        num_envs: int | None = None,
        autoreset: Any = DISABLED,
        reward_weights: RewardWeights | None = None,
    ) -> None:
        first, self._tracker = example_transition, EpisodeTracker(num_envs, autoreset)
        self._weights = checked_reward_weights(reward_weights)
        layout = _layout_of(first, self._weights)
        capacity = whole_number("capacity", capacity, minimum=self._tracker.width)
        self._store = Ring(layout, capacity, self._tracker.width)
        self.metadata = dict(first.metadata) if isinstance(first, Episodes) else {}
        # The environment and the lane of the last episode that `extend` added.
        self._environment: int | None = None
        self._lane = 0
        self._named_environments = 0  # One more than the highest that an added episode named.
        self._prepare()
        if isinstance(first, Episodes):
            self.extend(first)

    @property
    def capacity(self) -> int:
        """The most transitions that it holds."""
        return self._store.capacity

    @property
    def num_envs(self) -> int | None:
        """As it was given."""
        return self._tracker.num_envs

    @property
    def lock(self) -> Lock:
        """Every method takes it. Within `with buffer.lock:`, no other thread changes the buffer."""
        return self._store.lock

    def __len__(self) -> int:
        return self.num_transitions

    def __repr__(self) -> str:
        lanes = f", num_envs={self.num_envs}" if self.num_envs else ""
        return f"ReplayBuffer({len(self):,} of {self.capacity:,} transitions{lanes})"

    def add(self, transition: Transition, *, last: Any = False, active: Any = True) -> None:
        """Adds one step. One that doesn't start where the one before led begins a new episode.

        Args:
            transition: like the example; with `num_envs`, a batch with a row for each environment.
                A discount of 0 ends the episode as terminated. `next_observation` is never that
                of a reset, so under 'same_step' put the final one there, or use `add_step`.
            last: ends the episode as truncated, unless it is terminated. With `num_envs`, a mask.
            active: a mask of the environments whose step counts.

        Raises:
            ValueError: a leaf is missing, unexpected or doesn't fit. Nothing has then changed.

        Example:
            >>> step = rd.Transition(np.float32([0]), 0, 1.0, 1.0, np.float32([1]))
            >>> buffer = rd.ReplayBuffer(step, capacity=100)
            >>> buffer.add(step, last=True)
            >>> buffer.episodes().endings.tolist()
            ['truncated']
        """
        with self._store.lock:
            self._writer.add(self._parser.of_transition(transition, last, active))

    def add_step(
        self,
        observation: Nest,
        action: Nest,
        reward: Any,
        next_observation: Nest,
        *,
        terminated: Any = False,
        truncated: Any = False,
        discount: Any = None,
        active: Any = True,
        info: Any = None,
        policy_state: Nest = None,
        next_policy_state: Nest = None,
        episode_info: Any = None,
    ) -> None:
        """`add` for a step as Gymnasium gives it. It takes what `Collector.add` takes.

        Args:
            observation, action, reward, next_observation: the step.
            terminated: the episode ended for good, so the discount is 0. It outranks `truncated`,
                but not old Gym's `TimeLimit.truncated` in the info.
            truncated: the episode met a time limit.
            discount: by default 1. A discount of 0 terminates the episode.
            active: a mask of the environments whose step counts.
            info: a dict; for many environments, a list of dicts, or a dict of batched values with
                Gymnasium's masks. Of its keys, those that are extras of the example are stored.
            policy_state: the policy's state at `observation`, if the example has that extra.
            next_policy_state: its state at `next_observation`.
            episode_info: items for the info of this step's episode, given like `info`.

        Raises:
            ValueError: a value is missing or doesn't fit. Nothing has then changed.

        Example:
            >>> buffer = rd.ReplayBuffer(rd.Transition(0.0, 0, 0, 1, 0.0), 100, num_envs=2)
            >>> buffer.add_step([0.0, 5.0], [1, 1], [0, 1], [1.0, 6.0], terminated=[False, True])
            >>> rd.transitions(buffer)[:].discount.tolist()
            [1.0, 0.0]
        """
        states = policy_state, next_policy_state
        options = StepOptions(terminated, truncated, discount, active, info, *states, episode_info)
        with self._store.lock:
            steps = self._parser.of_step(observation, action, reward, next_observation, options)
            if self._info_leaves:
                steps.values.update(stored_columns(steps.infos, self._info_leaves))
            self._writer.add(steps)

    def add_steps(
        self,
        observation: Nest,
        action: Nest,
        reward: Any,
        next_observation: Nest,
        *,
        terminated: Any = False,
        truncated: Any = False,
        discount: Any = None,
        active: Any = True,
        info: Any = None,
        policy_state: Nest = None,
        next_policy_state: Nest = None,
        episode_info: Any = None,
    ) -> None:
        """Adds a rollout, whole or not at all. It is the same as `add_step` for each time step.

        Args:
            observation, action, reward, next_observation: each leaf is [time, environments, ...],
                or [time, ...] without `num_envs`.
            terminated, truncated, active: a mask with those first axes, or one bool for all.
            discount, policy_state, next_policy_state: with those first axes too.
            info, episode_info: a dict of values that are stacked by time, or a list with what
                `add_step` takes for each time step.

        Raises:
            ValueError: the values disagree in shape, or one doesn't fit. Nothing has then changed.

        Example:
            >>> buffer = rd.ReplayBuffer(rd.Transition(0.0, 0, 0, 1, 0.0), 100, num_envs=2)
            >>> x = np.array([[0.0, 5.0], [1.0, 6.0], [2.0, 7.0]])
            >>> buffer.add_steps(x, x > 1, x / 2, x + 1, terminated=x == 6)
            >>> buffer.episodes().lengths.tolist()
            [3, 2, 1]
        """
        states = policy_state, next_policy_state
        options = StepOptions(terminated, truncated, discount, active, info, *states, episode_info)
        length = rollouts.length_of(observation, self._tracker.num_envs)
        with self._store.lock:
            columns = rollouts.info_columns(info, self._info_leaves, length, self._tracker)
            of_steps = self._columns_parser if columns else self._parser  # That skips their keys.
            parser = self._rollouts = rollouts.parser_for(length, of_steps, self._rollouts)
            steps = parser.of_rollout(observation, action, reward, next_observation, options)
            for leaf, column in columns.items():
                rows, name = column.take(steps.envs, 0), f"info:{leaf.path[1]}"
                steps.values[leaf.path] = cast(rows, rows.shape, leaf.dtype, name)
            if self._info_leaves and not columns:
                steps.values.update(stored_columns(steps.infos, self._info_leaves))
            if length:
                self._writer.add_rollout(steps, length)

    def reset(self, *, mask: Any = True) -> None:
        """Call this when you reset environments yourself, as after loading a checkpoint.

        Their episodes stay unfinished, and their next step starts a new one. No step is dropped.

        Args:
            mask: of those environments. By default all.

        Example:
            >>> buffer = rd.ReplayBuffer(rd.Transition(0.0, 0, 0, 1, 0.0), 100)
            >>> buffer.add_step(0.0, 1, 0.5, 0.0)
            >>> buffer.reset()
            >>> buffer.add_step(0.0, 1, 0.5, 0.0)
            >>> len(buffer.episodes())
            2
        """
        with self._store.lock, uninterrupted():
            self._tracker.reset(mask)

    def extend(self, episodes: Episodes) -> None:
        """Adds every transition of some episodes, with the extras that the buffer stores.

        Args:
            episodes: one that goes on from the unfinished one before it becomes part of that. With
                `num_envs`, a collector's pieces go on in their environments' lanes, and other
                episodes go to the lanes that have had the fewest steps. With
                `reward_weights`, their rewards are computed anew from their `objectives`.

        Raises:
            ValueError: a leaf is missing or doesn't fit. Nothing has then changed.

        Example:
            >>> episodes = rd.Episodes.example()
            >>> buffer = rd.ReplayBuffer(episodes, capacity=100)
            >>> buffer.extend(episodes)
            >>> len(buffer)
            16
        """
        if not isinstance(episodes, Episodes):
            raise TypeError(f"extend takes Episodes, not a {type(episodes).__name__}.")
        with self._store.lock, uninterrupted():
            self._extend(episode_store(episodes))
            if len(self) < min(episodes.num_transitions, self.capacity):
                warn(
                    f"The buffer holds only {len(self):,} of these {episodes.num_transitions:,} "
                    "transitions, since an episode stays in one lane, and some lanes are full. "
                    "Give it a larger capacity."
                )

    def sample(self, batch_size: int | tuple[int, int], *, rng: Rng = None) -> Transition:
        """One-step transitions with the stored extras, drawn uniformly with replacement.

        Args:
            batch_size: the number of transitions; or a pair (a, b), for a batches of b.
            rng: a NumPy generator or a seed. None draws one.

        Returns:
            A batch, in new arrays. For other samples, use `rd.transitions(buffer, ...).sample`.

        Raises:
            ValueError: the buffer is empty.

        Example:
            >>> buffer = rd.ReplayBuffer(rd.Episodes.example(), capacity=100)
            >>> buffer.sample(4).observation.shape
            (4,)
        """
        return self._view.sample(batch_size, rng=rng)

    def episodes(self) -> Episodes:
        """A copy of all that is held.

        Returns:
            `Episodes`, by environment and then by time, with the buffer's `metadata`. With
            `num_envs`, an episode's info has its `environment`.

        Example:
            >>> buffer = rd.ReplayBuffer(rd.Episodes.example(), capacity=100)
            >>> buffer.episodes().endings.tolist()
            ['truncated', 'truncated']
        """
        with self._store.lock:
            catalog, lanes, first_keys = self._store.catalog()
            if self.num_envs:
                pairs = zip(catalog.info, lanes.tolist(), strict=True)
                infos = tuple({ENVIRONMENT: lane, **info} for info, lane in pairs)
                catalog = dataclasses.replace(catalog, info=infos)
            return Episodes(self._store.copy(catalog, first_keys), self.metadata)

    def clear(self) -> None:
        """Forgets all steps.

        Example:
            >>> buffer = rd.ReplayBuffer(rd.Episodes.example(), capacity=100)
            >>> buffer.clear()
            >>> len(buffer)
            0
        """
        with self._store.lock, uninterrupted():
            self._clear(slice(None))

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Writes a folder of shards, whole or not at all. A long episode is cut into pieces.

        Args:
            path: a folder, or the fsspec URL of one. An earlier buffer there is replaced.
            overwrite: also replace any other dataset.

        Raises:
            FileExistsError: another dataset is there, and `overwrite` is off.

        Example:
            >>> buffer = rd.ReplayBuffer(rd.Episodes.example(), capacity=100)
            >>> buffer.save("buffer")
        """
        ring, tracker = self._store, self._tracker
        with ring.lock:
            resetting = () if tracker.resetting is None else np.flatnonzero(tracker.resetting)
            settings = Settings(
                self.capacity,
                tracker.num_envs,
                tracker.autoreset,
                oldest=tuple(ring.oldest().tolist()),
                closed=tuple(np.flatnonzero(~tracker.is_open).tolist()),
                resetting=tuple(map(int, resetting)),
                reward_weights=self._weights,
            )
            environments = [*range(ring.lanes)] if self.num_envs else [self._environment]
            pieces = saved_buffer.pieces_of(ring, environments, PIECE_BYTES)
            saved_buffer.write_buffer(pieces, self.layout, self.metadata, settings, path, overwrite)
        time.sleep(_TURN_SECONDS)  # Locks aren't fair: a thread that saves in a loop would keep it.

    @classmethod
    def load(cls, path: PathLike | Dataset) -> "ReplayBuffer":
        """Reads what `save` wrote.

        Args:
            path: its folder.

        Returns:
            The buffer as it was. The episodes that were under way can go on.

        Raises:
            DataError: the folder is damaged, or holds a dataset that is no buffer.

        Example:
            >>> rd.ReplayBuffer(rd.Episodes.example(), capacity=100).save("buffer")
            >>> rd.ReplayBuffer.load("buffer").capacity
            100
        """
        dataset, metadata, saved = saved_buffer.open_buffer(path)
        empty = no_episodes(dataset.layout)
        buffer = cls(
            empty,
            saved.capacity,
            num_envs=saved.num_envs,
            autoreset=saved.autoreset,
            reward_weights=saved.reward_weights,
        )
        buffer.metadata, ring = metadata, buffer._store
        ring.start_at(np.array(saved.oldest, np.int64))
        for piece in dataset.pieces():
            buffer._extend(episode_store(piece))
        buffer._tracker.is_open[list(saved.closed)] = False
        if saved.resetting:
            buffer._tracker.resetting = np.isin(np.arange(ring.lanes), saved.resetting)
        return buffer

    def __copy__(self) -> "ReplayBuffer":
        return copy.deepcopy(self)  # Two buffers on the same rows would ruin each other.

    def __getstate__(self) -> dict[str, Any]:
        # For a DataLoader's workers. What `_prepare` makes is left out.
        names = "_store", "metadata", "_environment", "_lane", "_named_environments"
        own = {name: vars(self)[name] for name in names}
        return {**own, "_weights": self._weights, "_tracker": copy.deepcopy(self._tracker)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._prepare()

    def _prepare(self) -> None:
        extras = by_given_path(self.layout.under("extras"))
        self._writer = RingWriter(self._store, self._tracker)
        self._info_leaves = {p: x for p, x in extras.items() if x.path[1] != POLICY_STATE}
        if self._weights:
            del self._info_leaves[OBJECTIVES]
        info_keys = [path[1] for path in self._info_leaves]
        self._parser = StepParser(self._tracker, self.layout.leaves, info_keys, self._weights)
        self._columns_parser = StepParser(self._tracker, self.layout.leaves, (), self._weights)
        self._rollouts = None
        # A view of `self` would be a reference cycle, which would delay freeing the memory.
        self._view = transitions(Source(self._store), extras=[extra_name(p[1]) for p in extras])

    def _clear(self, lanes: Any) -> None:
        self._store.clear(lanes)
        self._tracker.is_open[lanes] = False

    def _extend(self, store: EpisodeStore) -> None:
        if self._weights:
            vector_rewards.check_objectives(store, self._weights)
        ring, counts = self._store, store.catalog.transition_counts
        lanes, environments = np.zeros(len(counts), np.int64), self._named_environments
        if self.num_envs:
            named = map(extending.environment_of, store.catalog.info)
            environments = max([environments, *(x + 1 for x in named if x is not None)])
            known = max(environments, ring.lanes if self._tracker.has_stepped else 0)
            lanes = extending.lanes_of(
                store.catalog, ring, self._tracker.is_open, self._lane, known
            )
        evicted = extending.evicted_at_once(counts, lanes, ring.capacities)
        overflowing, kept = lanes[evicted > 0], np.flatnonzero(evicted < counts)
        if len(kept) < len(counts):  # Episodes that would be evicted at once aren't worth casting.
            store = store.select(kept)
        store = store.decoded(self.layout.leaves)
        slabs, catalog, are_cut = extending.fitted_slabs(store, self.layout), store.catalog, False
        if self._weights:
            slabs = vector_rewards.reweighted(slabs, self.layout, self._weights)
        self._named_environments = environments  # Nothing is refused from here on.
        if len(overflowing):
            self._clear(overflowing)
        for number, (lane, skipped) in enumerate(zip(lanes[kept], evicted[kept], strict=True)):
            info = catalog.info[number]
            environment = extending.environment_of(info)
            is_same_stream = bool(self.num_envs) or environment == self._environment
            may_go_on = is_same_stream and info.get(APART) is not True
            was_open = bool(self._tracker.is_open[lane])
            went_on = self._writer.extend(
                int(lane), slabs, catalog, number, int(skipped), may_go_on
            )
            ring.update_info(lane, info.get(OWN_INFO, {}))
            if catalog.first_steps[number] > 0 and not went_on and APART not in info:
                if environment is None:
                    are_cut |= bool(self.num_envs) and was_open
                else:
                    are_cut |= not is_same_stream
            self._environment, self._lane = environment, int(lane)
        if are_cut:
            warn(
                "These are pieces of several environments' episodes. Each becomes an episode of "
                "its own, so n-step returns stop at its end. Use one collector for all "
                "environments, and make the buffer with the collector's num_envs."
            )


def _layout_of(example: Any, weights: Weights | None) -> Layout:
    if isinstance(example, Episodes):
        if weights:
            vector_rewards.check_objectives(episode_store(example), weights)
        return Layout(example.layout.leaves)
    example, leaves = as_transition(example), []
    if weights:
        example = vector_rewards.with_vector_reward(example, weights)
        leaves = [vector_rewards.objectives_leaf(weights)]
    layout = Layout(leaves + leaves_of(example))
    parser = StepParser(EpisodeTracker(None, DISABLED), layout.leaves, (), weights)
    parser.of_transition(example, last=False, active=True)  # Its next values must fit too.
    return layout
