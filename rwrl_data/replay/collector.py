"""Steps from one environment or many, gathered into episodes."""

import collections
import copy
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rwrl_data.core.episodes import Episodes
from rwrl_data.core.objectives import RewardWeights, checked_reward_weights, weighted_reward
from rwrl_data.core.samples import Transition
from rwrl_data.replay import rollouts, vector_rewards
from rwrl_data.replay.step_fields import Values, leaves_of, next_path
from rwrl_data.replay.step_infos import POLICY_STATE, Info, InfoKeys
from rwrl_data.replay.step_parser import ENVIRONMENT, StepOptions, StepParser
from rwrl_data.replay.tracker import EpisodeTracker, Steps
from rwrl_data.replay.vector_steps import DISABLED, WITHOUT_FINAL
from rwrl_data.store.catalog import ENDINGS, Ending, Entry
from rwrl_data.store.layout import Layout, Leaf
from rwrl_data.store.packing import Packer
from rwrl_data.support.arguments import flag, whole_number
from rwrl_data.support.arrays import Array, as_array
from rwrl_data.support.errors import counted
from rwrl_data.support.interrupts import uninterrupted
from rwrl_data.support.nests import Nest, Path


@dataclasses.dataclass(eq=False)
class _Run:
    """One environment's consecutive steps that are yet to be handed over."""

    env: int
    opening: dict[Path, Array]  # The first observation and policy state; the pool has the rest.
    first_step: int
    info: dict[str, Any]
    rows: list[int] = dataclasses.field(default_factory=list)  # In the pool.
    ending: Ending = Ending.UNFINISHED


class Collector:
    """Gathers steps with `add`, and hands them over as `Episodes` with `take`.

    Args:
        num_envs: the number of parallel environments, which every argument of `add` then has as its
            first axis. By default there is one environment, and no such axis.
        autoreset: how the environments reset themselves: 'next_step', 'same_step',
            'same_step_without_final' or 'disabled'. Pass a vector environment itself, and it tells.
        expected_steps: room to set aside, for all environments together. It grows when needed.
        example: one transition, which fixes shapes and dtypes. By default the first step does.
        metadata: that of the episodes handed over.
        reward_weights: for a vector reward, a weight for each objective. The vector is stored as
            the extra `objectives`, and the reward is its weighted sum.

    Example:
        >>> collector = rd.Collector(num_envs=2)
        >>> collector.add([0.0, 5.0], [1, 1], [0.0, 1.0], [1.0, 6.0], terminated=[False, True])
        >>> collector.take().endings.tolist()
        ['unfinished', 'terminated']
    """

    def __init__(
        self,
        *,
        num_envs: int | None = None,
        autoreset: Any = DISABLED,
        expected_steps: int = 0,
        example: Transition | None = None,
        metadata: Mapping[str, Any] | None = None,
        reward_weights: RewardWeights | None = None,
    ) -> None:
        self._weights = checked_reward_weights(reward_weights)
        self._rollouts: rollouts.RolloutParser | None = None
        self._tracker = EpisodeTracker(num_envs, autoreset)
        self._pool = _StepPool(whole_number("expected_steps", expected_steps, minimum=0))
        self._metadata = dict(metadata or {})
        self._leaves: list[Leaf] = []  # All but those of the info.
        extras = {}
        if example is not None:
            if not isinstance(example, Transition):
                raise TypeError(f"example must be an rd.Transition, not {type(example).__name__}.")
            if self._weights:
                example = vector_rewards.with_vector_reward(example, self._weights)
                weighted_reward(as_array(example.reward, "reward"), self._weights)
            extras = dict(example.extras)
            state = extras.pop(POLICY_STATE, None)
            extras.pop(f"next_{POLICY_STATE}", None)
            self._leaves = self._expect(example.observation, example.action, state, leading_axes=0)
        self._info_keys = InfoKeys.of(extras)
        # The steps that wait, by their rows, and their runs; both from the oldest on.
        self._steps = collections.OrderedDict[int, tuple[_Run, Info]]()
        self._runs = collections.OrderedDict[_Run, None]()
        # For each environment: its newest run, and where its last step led.
        self._newest: dict[int, _Run] = {}
        self._latest: dict[Path, Array] = {}
        # Rows of the last `take`. The next call frees them, so Ctrl-C in `take` loses no step.
        self._handed_over: dict[_Run, list[int]] = {}

    def __len__(self) -> int:
        """The number of steps that wait to be taken."""
        self._forget_handed_over()
        return len(self._steps)

    def __repr__(self) -> str:
        environments = counted(self._tracker.width, "environment")
        return f"Collector({counted(len(self), 'step')}, {environments})"

    def add(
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
        """Copies one step of each active environment.

        A step whose observation isn't the last one's next observation starts a new episode.

        Args:
            observation, action, reward, next_observation: the step.
            terminated: the episode ended for good, so the discount is 0. It outranks `truncated`,
                but not old Gym's `TimeLimit.truncated` in the info.
            truncated: the episode met a time limit.
            discount: by default 1. A discount of 0 terminates the episode.
            active: a mask of the environments whose step counts.
            info: values for the extras: a dict. For many environments, a list of dicts, or a dict
                of batched values with Gymnasium's masks.
            policy_state: the policy's state at `observation`, on every step or on none.
            next_policy_state: its state at `next_observation`.
            episode_info: items for the info of this step's episode, given like `info`.

        Raises:
            ValueError: a value doesn't fit those of earlier steps. Nothing has then changed.

        Example:
            >>> collector = rd.Collector()
            >>> collector.add(0.0, 1, 0.5, 1.0, info={"lives": 3})
            >>> collector.take()[0].extras["lives"].tolist()
            [3]
        """
        self._forget_handed_over()
        is_batched = self._tracker.num_envs is not None
        leaves = self._leaves or self._expect(observation, action, policy_state, is_batched)
        states = policy_state, next_policy_state
        options = StepOptions(terminated, truncated, discount, active, info, *states, episode_info)
        steps = self._parser.of_step(observation, action, reward, next_observation, options)
        info_keys, infos = self._admit(steps)
        with uninterrupted():
            if len(steps.envs):
                self._leaves, self._info_keys = leaves, info_keys
                self._store(steps, infos)
            self._tracker.commit(steps)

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
        """Adds a rollout, whole or not at all. It is the same as `add` for each time step.

        Args:
            observation, action, reward, next_observation: each leaf is [time, environments, ...],
                or [time, ...] without `num_envs`.
            terminated, truncated, active: a mask with those first axes, or one bool for all.
            discount, policy_state, next_policy_state: with those first axes too.
            info, episode_info: a dict of values that are stacked by time, or a list with what
                `add` takes for each time step.

        Raises:
            ValueError: the values disagree in shape, or one doesn't fit. Nothing has then changed.

        Example:
            >>> collector = rd.Collector(num_envs=2)
            >>> x = np.array([[0.0, 5.0], [1.0, 6.0], [2.0, 7.0]])
            >>> collector.add_steps(x, x > 1, x / 2, x + 1, terminated=x == 6)
            >>> collector.take().lengths.tolist()
            [3, 2, 1]
        """
        states = policy_state, next_policy_state
        options = StepOptions(terminated, truncated, discount, active, info, *states, episode_info)
        self._forget_handed_over()
        num_envs, width = self._tracker.num_envs, self._tracker.width
        length = rollouts.length_of(observation, num_envs)
        leaves = self._leaves or self._expect(observation, action, policy_state, 1 + bool(num_envs))
        parser = self._rollouts = rollouts.parser_for(length, self._parser, self._rollouts)
        rollout = parser.of_rollout(observation, action, reward, next_observation, options)
        info_keys, infos = self._admit(rollout)
        with uninterrupted():
            done = 0
            for steps in rollout.by_time(length, width):
                if count := len(steps.envs):
                    self._leaves, self._info_keys = leaves, info_keys
                    self._store(steps, infos[done : done + count])
                self._tracker.commit(steps)
                done += count

    def take(self, *, steps: int | None = None, ended: bool = False) -> Episodes:
        """Hands over the oldest steps, and keeps the rest.

        Args:
            steps: how many. By default all. An episode that is cut is unfinished, and goes on in a
                later round with the right `first_step`.
            ended: only the episodes that can't go on, so that none is cut.

        Returns:
            `Episodes`, by environment and then by time. With `num_envs`, an episode's info has its
            `environment`.

        Raises:
            ValueError: fewer steps wait, or neither a step nor an example has given the spec.

        Example:
            >>> collector = rd.Collector()
            >>> collector.add(0.0, 1, 0.5, 1.0)
            >>> len(collector.take(ended=True)), len(collector.take())
            (0, 1)
        """
        self._forget_handed_over()
        counts = self._counts_to_take(steps, flag("ended", ended))
        if not self._leaves:
            raise ValueError("The collector has had no step, and no example to give the spec.")
        taken = {run: run.rows[: counts[run]] for run in sorted(counts, key=lambda run: run.env)}
        infos = [self._steps[row][1] for rows in taken.values() for row in rows]
        extras = {("extras", *path): x for path, x in self._info_keys.stack(infos).items()}
        info_leaves = [Leaf(path, x.shape[1:], x.dtype, False) for path, x in extras.items()]
        packer = Packer(Layout(self._leaves + info_leaves), len(infos) + len(taken))
        columns, done = self._pool.columns, 0
        for run, rows in taken.items():
            leaves = {path: column.take(rows, 0) for path, column in columns.items()}
            leaves |= {path: column[done : done + len(rows)] for path, column in extras.items()}
            for path, opening in run.opening.items():
                leaves[path] = np.concatenate([opening, leaves[path]])
            ending = run.ending if len(rows) == len(run.rows) else Ending.UNFINISHED
            info, done = copy.deepcopy(run.info), done + len(rows)
            has_final = ending == Ending.UNFINISHED or self._tracker.autoreset != WITHOUT_FINAL
            packer.append(leaves, Entry(len(rows), ending, run.first_step, has_final, info))
        episodes = Episodes(packer.finish(), self._metadata)
        try:
            self._handed_over = taken
            return episodes
        except BaseException:  # The caller didn't get them.
            self._handed_over = {}
            raise

    def reset(self, *, mask: Any = True) -> None:
        """Call this when you reset environments yourself.

        Their episodes stay unfinished, and their next step starts a new one. No step is dropped.

        Args:
            mask: of those environments. By default all.

        Example:
            >>> collector = rd.Collector()
            >>> collector.add(0.0, 1, 0.5, 0.0)
            >>> collector.reset()
            >>> collector.add(0.0, 1, 0.5, 0.0)
            >>> len(collector.take())
            2
        """
        with uninterrupted():
            self._tracker.reset(mask)

    def _admit(self, steps: Steps) -> tuple[InfoKeys, list[Info]]:
        keys, infos = self._info_keys.admit(steps.infos)
        if self._weights and any(path[0] == vector_rewards.NAME for path in keys.blanks):
            raise ValueError(
                f"With reward_weights, the extra {vector_rewards.NAME!r} is the vector reward. "
                "Leave that key out of the info, or rename it."
            )
        return keys, infos

    def _store(self, steps: Steps, infos: list[Info]) -> None:
        given, leaves = steps.values, self._leaves
        before = {x.path: given[x.path] for x in leaves if x.per_observation}
        after = {x.path: given[next_path(x.path) if x.path in before else x.path] for x in leaves}
        rows = self._pool.put(after, len(steps.envs))
        for number, run in enumerate(self._runs_for(steps.envs, before, after)):
            run.rows.append(rows[number])
            self._steps[rows[number]], self._runs[run] = (run, infos[number]), None
            if steps.episode_infos:
                run.info.update(steps.episode_infos[number])
            if steps.endings is not None:
                run.ending = ENDINGS[steps.endings[number]]

    def _expect(
        self, observation: Nest, action: Nest, state: Nest, leading_axes: int
    ) -> list[Leaf]:
        extras = () if state is None else {POLICY_STATE: state, f"next_{POLICY_STATE}": state}
        leaves = leaves_of(Transition(observation, action, 0, 1, observation, extras), leading_axes)
        leaves += [vector_rewards.objectives_leaf(self._weights)] if self._weights else []
        self._parser = StepParser(self._tracker, leaves, None, self._weights)
        return leaves

    def _counts_to_take(self, steps: int | None, ended: bool) -> dict[_Run, int]:
        """How many of its first steps each run hands over. The steps that stay are not visited."""
        if ended:
            if steps is not None:
                raise ValueError("Take either a number of steps or the ended episodes, not both.")
            open_runs = {run for env, run in self._newest.items() if self._tracker.is_open[env]}
            return {run: len(run.rows) for run in self._runs if run not in open_runs}
        count = len(self) if steps is None else whole_number("steps", steps, minimum=0)
        if count > len(self):
            raise ValueError(f"Can't take {counted(count, 'step')}: {self!r} has too few.")
        return collections.Counter(run for run, _ in itertools.islice(self._steps.values(), count))

    def _forget_handed_over(self) -> None:
        if self._handed_over:
            with uninterrupted():
                while self._handed_over:
                    self._forget(*self._handed_over.popitem())

    def _forget(self, run: _Run, rows: list[int]) -> None:
        """Drops the run's first steps, which are in these rows of the pool."""
        run.opening = {path: self._pool.columns[path][rows[-1:]] for path in run.opening}
        run.first_step += len(rows)
        del run.rows[: len(rows)]
        if not run.rows:
            del self._runs[run]
        for row in rows:
            del self._steps[row]
        self._pool.free(rows)

    def _runs_for(self, envs: Array, before: Values, after: Values) -> list[_Run]:
        """The run that each step continues or opens."""
        self._latest = self._latest or {
            path: np.zeros((self._tracker.width, *x.shape[1:]), x.dtype)
            for path, x in before.items()
        }
        latest = {path: rows[envs] for path, rows in self._latest.items()}
        begins, is_cut = self._tracker.open_episodes(envs, latest, before)
        for path, rows in self._latest.items():
            rows[envs] = after[path]
        for row in np.flatnonzero(begins | is_cut).tolist():
            env, opening = envs.item(row), {path: x[[row]] for path, x in before.items()}
            first_step, info = 0, {ENVIRONMENT: env} if self._tracker.num_envs else {}
            if is_cut[row]:
                cut = self._newest[env]
                first_step, info = cut.first_step + len(cut.rows), dict(cut.info)
            self._newest[env] = _Run(env, opening, first_step, info)
        return [self._newest[env] for env in envs.tolist()]


class _StepPool:
    """Rows for steps that come one at a time and leave in any order. It grows when it is full."""

    def __init__(self, expected_steps: int) -> None:
        self.columns: dict[Path, Array] = {}
        self._room, self._used = expected_steps, 0
        self._freed: list[int] = []

    def put(self, values: Mapping[Path, Array], count: int) -> list[int]:
        """Copies `count` steps, and returns their rows."""
        rows = [self._freed.pop() for _ in range(min(count, len(self._freed)))]
        used = self._used + count - len(rows)
        if not self.columns or used > self._room:
            room = self._room if used <= self._room else 2 * used
            grown = {path: np.empty((room, *x.shape[1:]), x.dtype) for path, x in values.items()}
            for path, held in self.columns.items():
                grown[path][: self._used] = held[: self._used]
            self.columns, self._room = grown, room
        rows += range(self._used, used)
        self._used, indices = used, np.array(rows)
        for path, column in self.columns.items():
            column[indices] = values[path]
        return rows

    def free(self, rows: Sequence[int]) -> None:
        self._freed += rows
