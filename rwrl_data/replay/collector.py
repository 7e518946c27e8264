"""Steps from one environment or many, gathered into episodes."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from rwrl_data.core.episodes import Episodes
from rwrl_data.core.samples import Transition
from rwrl_data.replay.collector_input import fitted, flags, leaves_of, scalars
from rwrl_data.replay.step_infos import POLICY_STATE, Info, InfoKeys
from rwrl_data.replay.step_queue import StepQueue
from rwrl_data.replay.vector_steps import (
    DISABLED,
    NEXT_STEP,
    SAME_STEP,
    autoreset_mode,
    split_infos,
)
from rwrl_data.store.catalog import Ending, Entry
from rwrl_data.store.layout import DISCOUNT, REWARD, Layout, Leaf
from rwrl_data.store.packing import Packer
from rwrl_data.support import nests
from rwrl_data.support.arguments import flag, whole_number
from rwrl_data.support.arrays import Array, as_array, cast, rows_differ
from rwrl_data.support.errors import counted
from rwrl_data.support.json_values import from_json, to_json
from rwrl_data.support.nests import Nest, Path

ENVIRONMENT = "environment"  # In an episode's info: which of several it is from.
_OBSERVATION, _ACTION, _STATE = ("observation",), ("action",), ("extras", POLICY_STATE)
_FLOAT = np.dtype(np.float32)
_Fields = dict[Path, dict[Path, Leaf]]


@dataclasses.dataclass(eq=False)
class _Run:
    """One environment's consecutive steps that are yet to be handed over."""

    env: int
    opening: dict[Path, Array]  # The first observation and policy state; the queue has the rest.
    first_step: int
    info: dict[str, Any]
    length: int = 0
    ending: Ending = Ending.UNFINISHED


class Collector:
    """Gathers steps with `add`, and hands them over as `Episodes` with `take`.

    Args:
        num_envs: the number of parallel environments, which every argument of `add` then has as its
            first axis. By default there is one environment, and no such axis.
        autoreset: how the environments reset themselves: 'next_step', 'same_step' or 'disabled'.
            For a Gymnasium vector environment, always pass `envs.metadata["autoreset_mode"]`.
        expected_steps: room to set aside, for all environments together. It grows when needed.
        example: one transition, which fixes shapes and dtypes. By default the first step does.
        metadata: that of the episodes handed over.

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
    ) -> None:
        self._num_envs = None if num_envs is None else whole_number("num_envs", num_envs)
        self._width = self._num_envs or 1
        self._autoreset = autoreset_mode(autoreset)
        self._queue = StepQueue(whole_number("expected_steps", expected_steps, minimum=0))
        self._metadata = dict(metadata or {})
        self._fields: _Fields = {}
        extras = {}
        if example is not None:
            if not isinstance(example, Transition):
                raise TypeError(f"example must be an rd.Transition, not {type(example).__name__}.")
            extras = dict(example.extras)
            state = extras.pop(POLICY_STATE, None)
            extras.pop(f"next_{POLICY_STATE}", None)
            self._fields = _fields_of(example.observation, example.action, state, batched=False)
        self._info_keys = InfoKeys.of(extras)
        self._steps: list[tuple[_Run, Info]] = []
        # For each environment: its run, where its last step led, and whether it resets next.
        self._open: list[_Run | None] = [None] * self._width
        self._latest: dict[Path, Array] = {}
        self._resetting = np.zeros(self._width, bool)

    def __len__(self) -> int:
        """The number of steps that wait to be taken."""
        return len(self._queue)

    def __repr__(self) -> str:
        return f"Collector({counted(len(self), 'step')}, {counted(self._width, 'environment')})"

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
            terminated: the episode ended for good, so the discount is 0. It outranks `truncated`.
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
        terminated = flags(terminated, "terminated", self._width)
        ended = terminated | flags(truncated, "truncated", self._width)
        envs = np.flatnonzero(flags(active, "active", self._width) & ~self._resetting)
        fields = self._fields or _fields_of(
            observation, action, policy_state, batched=self._num_envs is not None
        )

        def fit(nest: Nest, name: str, field: Path) -> dict[Path, Array]:
            return fitted(nest, name, fields[field], self._num_envs, envs)

        def floats(value: Any, name: str) -> Array:
            return cast(scalars(value, name, self._width)[envs], envs.shape, _FLOAT, name)

        before = fit(observation, "observation", _OBSERVATION)
        before |= fit(policy_state, POLICY_STATE, _STATE)
        rows = fit(next_observation, "next_observation", _OBSERVATION)
        rows |= fit(next_policy_state, f"next_{POLICY_STATE}", _STATE)
        rows |= fit(action, "action", _ACTION)
        rows[REWARD] = floats(reward, "reward")
        discounts = _FLOAT.type(1) if discount is None else floats(discount, "discount")
        rows[DISCOUNT] = np.where(terminated[envs], _FLOAT.type(0), discounts)
        infos = self._without_resets(self._split(info, "info", envs), rows, ended[envs], fields)
        info_keys, values = self._info_keys.admit(infos)
        facts = [self._copied(x) for x in self._split(episode_info, "episode_info", envs)]

        if len(envs):
            self._queue.push(rows, len(envs))
            self._fields, self._info_keys = fields, info_keys
            runs = self._runs_for(envs, before, rows)
            for row, run in enumerate(runs):
                run.length += 1
                run.info.update(facts[row])
                if rows[DISCOUNT][row] == 0 or ended[run.env]:
                    run.ending = Ending.TRUNCATED if rows[DISCOUNT][row] else Ending.TERMINATED
                    self._open[run.env] = None
            self._steps.extend(zip(runs, values, strict=True))
        if self._autoreset == NEXT_STEP:
            self._resetting = ended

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
        ended = flag("ended", ended)
        if ended:
            if steps is not None:
                raise ValueError("Take either a number of steps or the ended episodes, not both.")
            steps = self._put_ended_first()
        count = len(self) if steps is None else whole_number("steps", steps, minimum=0)
        if count > len(self):
            raise ValueError(f"Can't take {counted(count, 'step')}: {self!r} has too few.")
        if not self._fields:
            raise ValueError("The collector has had no step, and no example to give the spec.")
        rows_by_run: dict[_Run, list[int]] = {}
        for row, (run, _) in enumerate(self._steps[:count]):
            rows_by_run.setdefault(run, []).append(row)
        stacked = self._info_keys.stack([info for _, info in self._steps[:count]])
        extras = {("extras", *path): column for path, column in stacked.items()}
        layout = Layout(
            [leaf for field in self._fields.values() for leaf in field.values()]
            + [Leaf(path, (), _FLOAT, False) for path in (REWARD, DISCOUNT)]
            + [Leaf(path, x.shape[1:], x.dtype, False) for path, x in extras.items()]
        )
        columns = self._queue.front(count) | extras
        packer = Packer(layout, count + len(rows_by_run))
        for run in sorted(rows_by_run, key=lambda run: run.env):
            rows = np.array(rows_by_run[run])
            leaves = {path: column[rows] for path, column in columns.items()}
            for path, opening in run.opening.items():
                leaves[path] = np.concatenate([opening, leaves[path]])
            ending = run.ending if len(rows) == run.length else Ending.UNFINISHED
            info = copy.deepcopy(run.info)
            packer.append(leaves, Entry(len(rows), ending, run.first_step, True, info))
        episodes = Episodes(packer.finish(), self._metadata)

        for run, taken in rows_by_run.items():
            run.opening = {path: columns[path][taken[-1:]] for path in run.opening}
            run.first_step += len(taken)
            run.length -= len(taken)
        self._queue.drop(count)
        del self._steps[:count]
        return episodes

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
        for env in np.flatnonzero(flags(mask, "mask", self._width)):
            self._open[env], self._resetting[env] = None, False

    def _put_ended_first(self) -> int:
        """Reorders the steps that wait, and returns the number of those in ended episodes."""
        is_open = np.array([run is self._open[run.env] for run, _ in self._steps], bool)
        if is_open.any() and not is_open.all():
            order = np.argsort(is_open, kind="stable")
            for column in self._queue.front(len(self)).values():
                column[...] = column[order]
            self._steps = [self._steps[row] for row in order]
        return int((~is_open).sum())

    def _split(self, infos: Any, name: str, envs: Array) -> list[Mapping[str, Any]]:
        if self._num_envs is None and not isinstance(infos, Mapping | None):
            raise TypeError(f"{name} must be a dict, not {type(infos).__name__}.")
        shares = split_infos([infos] if self._num_envs is None else infos, self._width, name)
        return [shares[env] for env in envs]

    def _without_resets(
        self, infos: list[Mapping[str, Any]], rows: dict[Path, Array], ended: Array, fields: _Fields
    ) -> list[Mapping[str, Any]]:
        """Where a step shows a reset's observation and info, puts the final ones in their place."""
        if self._autoreset != SAME_STEP:
            if any("final_obs" in info for info in infos):
                raise ValueError("info has 'final_obs'. Make the collector autoreset='same_step'.")
            return infos
        if ended.any():  # The rows may be the caller's own arrays.
            rows.update({x.path: rows[x.path].copy() for x in fields[_OBSERVATION].values()})
        for row in np.flatnonzero(ended):
            final = infos[row].get("final_obs")
            fit = fitted(final, "info:final_obs", fields[_OBSERVATION], None, ended)
            for path, value in fit.items():
                rows[path][row : row + 1] = value
            infos[row] = infos[row].get("final_info", {})
        return infos

    def _copied(self, episode_info: Mapping[str, Any]) -> dict[str, Any]:
        """A copy that can be saved, with arrays for tensors."""
        if not episode_info:
            return {}
        if self._num_envs is not None and ENVIRONMENT in episode_info:
            raise ValueError("'episode_info:environment' is a reserved name.")
        plain = nests.map_leaves(
            lambda x: as_array(x, "episode_info") if hasattr(x, "__array__") else x, episode_info
        )
        return dict(from_json(to_json(plain, "episode_info")))

    def _runs_for(
        self, envs: Array, before: dict[Path, Array], after: dict[Path, Array]
    ) -> list[_Run]:
        """The run that each step continues or opens."""
        self._latest = self._latest or {
            path: np.zeros((self._width, *x.shape[1:]), x.dtype) for path, x in before.items()
        }
        same = {"observation": np.ones(len(envs), bool), "extras": np.ones(len(envs), bool)}
        for path, latest in self._latest.items():
            same[path[0]] &= ~rows_differ(latest[envs], before[path])
            latest[envs] = after[path]
        runs = []
        for row, env in enumerate(envs.tolist()):
            run = self._open[env] if same["observation"][row] else None
            if run is None or not same["extras"][row]:
                opening = {path: x[row : row + 1].copy() for path, x in before.items()}
                if run is None:
                    run = _Run(env, opening, 0, {ENVIRONMENT: env} if self._num_envs else {})
                else:  # An observation has room for one policy state, so the episode is cut here.
                    run = _Run(env, opening, run.first_step + run.length, dict(run.info))
                self._open[env] = run
            runs.append(run)
        return runs


def _fields_of(observation: Nest, action: Nest, state: Nest, batched: bool) -> _Fields:
    given = {_OBSERVATION: observation, _ACTION: action} | (
        {} if state is None else {_STATE: state}
    )
    fields: _Fields = {_STATE: {}}
    for field, nest in given.items():
        fields[field] = {x.path[len(field) :]: x for x in leaves_of(nest, field, batched)}
    return fields
