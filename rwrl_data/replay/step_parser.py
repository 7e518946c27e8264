"""The one meaning of a step's arguments, for the buffer and the collector."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rwrl_data.core.objectives import OBJECTIVES, weighted_reward
from rwrl_data.core.samples import Transition
from rwrl_data.replay import vector_steps
from rwrl_data.replay.step_fields import (
    FLOAT32,
    PLAIN_NUMBERS,
    Field,
    Values,
    as_transition,
    by_given_path,
    flags,
    floats,
    next_path,
    scalars,
)
from rwrl_data.replay.step_infos import POLICY_STATE, savable_copy
from rwrl_data.replay.tracker import EpisodeTracker, Steps
from rwrl_data.replay.vector_rewards import Weights, without_objectives
from rwrl_data.replay.vector_steps import (
    FINAL_STEP_KEYS,
    SAME_STEP,
    TIME_LIMIT,
    WITHOUT_FINAL,
    Infos,
)
from rwrl_data.store.catalog import TERMINATED, TRUNCATED, UNFINISHED
from rwrl_data.store.layout import DISCOUNT, REWARD, Leaf
from rwrl_data.support.arguments import flag
from rwrl_data.support.arrays import Array, as_array
from rwrl_data.support.errors import counted
from rwrl_data.support.nests import Nest

ENVIRONMENT = "environment"  # In an episode's info: which of several it is from.
_NEXT_STATE = f"next_{POLICY_STATE}"


class StepOptions(NamedTuple):
    """The keyword arguments of `Collector.add` and `ReplayBuffer.add_step`."""

    terminated: Any
    truncated: Any
    discount: Any
    active: Any
    info: Any
    policy_state: Nest
    next_policy_state: Nest
    episode_info: Any


class StepParser:
    """Checks a step against the leaves that are stored. It changes no episode.

    Args:
        info_keys: the keys of the info that the owner stores. None means all.
        weights: those of a vector reward, which the leaves then have as `objectives`.
        length: for a `RolloutParser`, the number of time steps.
    """

    def __init__(
        self,
        tracker: EpisodeTracker,
        leaves: Sequence[Leaf],
        info_keys: Collection[str] | None,
        weights: Weights | None,
        length: int | None = None,
    ) -> None:
        self.arguments = tracker, leaves, info_keys, weights
        self._tracker, self._num_envs, self._weights = tracker, tracker.num_envs, weights
        self._leading = tuple(x for x in (length, tracker.num_envs) if x is not None)
        self._width = math.prod(self._leading)
        self._all = np.arange(self._width, dtype=np.int64)
        self._ones = np.ones(self._width, FLOAT32)
        self._stores_infos = info_keys is None or bool(info_keys)
        needed = FINAL_STEP_KEYS if tracker.autoreset == SAME_STEP else {TIME_LIMIT}
        self._info_keys = None if info_keys is None else {*needed, *info_keys}
        self._batched_keys: set[str] = set()
        self._no_infos = Infos(None, "info", self._num_envs, None, set())
        given = by_given_path(leaves)
        objectives = {OBJECTIVES: given.pop(OBJECTIVES)} if weights else {}
        self._observed_paths = [path for path in given if path[0] == "observation"]
        self._has_extras = any(path[0] == "extras" for path in given)
        self._has_state = any(path[1:2] == (POLICY_STATE,) for path in given if path[0] == "extras")

        def field(*prefix: str) -> Field:
            return Field(prefix[-1], prefix, given, self._leading, length is not None)

        self._observation, self._next_observation = field("observation"), field("next_observation")
        self._action, self._extras = field("action"), field("extras")
        self._state, self._next_state = field("extras", POLICY_STATE), field("extras", _NEXT_STATE)
        self._final_observation = Field("info:final_obs", ("next_observation",), given, ())
        self._objectives = Field("reward", OBJECTIVES, objectives, self._leading)

    def of_transition(self, transition: Any, last: Any, active: Any) -> Steps:
        """See `ReplayBuffer.add`."""
        if type(transition) is not Transition:
            transition = as_transition(transition)
        observation, action, reward, discount, next_observation, extras = transition
        if self._weights:
            reward, extras = without_objectives(reward, extras)
        envs = self._active_envs(active, self._tracker.resetting)
        values = self._values(observation, action, reward, discount, next_observation, envs)
        if extras or self._has_extras:
            self._extras.fit(extras or None, envs, values)
        resets = self._mask_or_none(last if self._num_envs else flag("last", last), "last")
        if resets is None and envs is None:
            discounts = values[DISCOUNT]
            if discounts is self._ones or np.count_nonzero(discounts) == len(discounts):
                return Steps(self._all, values, None, None)
        # A discount of 0 announces a reset in an inactive row too, but not in a reset's own row.
        is_terminal = scalars(discount, "discount", self._width) == 0
        is_terminal[self._all if envs is None else envs] = values[DISCOUNT] == 0  # As rounded.
        if self._tracker.resetting is not None:
            is_terminal &= ~self._tracker.resetting
        return self._steps(
            envs, values, _either(resets, self._mask_or_none(is_terminal, "discount"))
        )

    def of_step(
        self, observation: Nest, action: Nest, reward: Any, following: Nest, options: StepOptions
    ) -> Steps:
        """See `Collector.add`."""
        terminated, truncated, discount, active, info, state, next_state, episode_info = options
        terminated = self._mask_or_none(terminated, "terminated")
        resets = _either(terminated, self._mask_or_none(truncated, "truncated"))
        picked = self._active_envs(active, self._resetting(resets))
        envs = self._all if picked is None else picked
        discount = self._ones if discount is None else discount
        values = self._values(observation, action, reward, discount, following, picked)
        if self._has_state or state is not None or next_state is not None:
            self._state.fit(state, picked, values)
            self._next_state.fit(next_state, picked, values)
        infos, finals = self._no_infos, {}
        if info is not None and (type(info) is not dict or info):
            infos = self._infos(info, "info", self._info_keys)
        if infos is not self._no_infos or self._tracker.autoreset == SAME_STEP:
            finals = self._take_final_observations(infos, envs, resets, values)
        if terminated is not None:
            discounts = values[DISCOUNT] = values[DISCOUNT].copy()
            rows = (terminated if picked is None else terminated[picked]).nonzero()[0]
            if infos is self._no_infos:
                discounts[rows] = 0
            else:
                for row in rows.tolist():
                    if not vector_steps.is_time_limit(finals.get(row) or infos.of(envs[row])):
                        discounts[row] = 0
        steps = self._steps(picked, values, resets)
        if self._stores_infos:
            steps = Steps(*steps[:4], _infos_by_row(infos, envs, finals))
        if episode_info is not None:
            steps = steps._replace(episode_infos=self._episode_infos(episode_info, envs))
        return steps

    def _steps(self, picked: Array | None, values: Values, resets: Array | None) -> Steps:
        envs, discounts = self._all if picked is None else picked, values[DISCOUNT]
        if resets is None and (discounts is self._ones or np.count_nonzero(discounts) == len(envs)):
            return Steps(envs, values, None, None)
        endings = np.empty(len(envs), np.int8)
        endings.fill(UNFINISHED)
        if resets is not None:
            endings[resets if picked is None else resets[picked]] = TRUNCATED
        if discounts is not self._ones:
            endings[discounts == 0] = TERMINATED
        if self._tracker.autoreset == WITHOUT_FINAL and resets is not None:
            # As in any episode without a final observation, the last known one stands in.
            for path in self._observed_paths:
                following = values[next_path(path)] = values[next_path(path)].copy()
                following[resets[envs]] = values[path][resets[envs]]
        return Steps(envs, values, endings, resets)

    def _resetting(self, resets: Array | None) -> Array | None:
        """A mask of the rows that are a reset, and no step. `resets` marks those that cause one."""
        return self._tracker.resetting

    def _infos(self, given: Any, name: str, keys: Collection[str] | None) -> Infos:
        return Infos(given, name, self._num_envs, keys, self._batched_keys)

    def _place(self, row: int) -> str:
        return f"environment {row}"

    def _active_envs(self, active: Any, resetting: Array | None) -> Array | None:
        """The environments whose row is a step to store. None stands for all."""
        if active is True and resetting is None:
            return None
        counts = flags(active, "active", self._width)
        envs = np.flatnonzero(counts if resetting is None else counts & ~resetting)
        return None if len(envs) == self._width else envs

    def _mask_or_none(self, value: Any, name: str) -> Array | None:
        """A mask of the environments. None if it marks none, as on nearly every step."""
        if value is False:
            return None
        mask = flags(value, name, self._width)
        return mask if np.count_nonzero(mask) else None

    def _values(
        self,
        observation: Nest,
        action: Nest,
        reward: Any,
        discount: Any,
        next_observation: Nest,
        envs: Array | None,
    ) -> Values:
        values: Values = {}
        self._observation.fit(observation, envs, values)
        self._next_observation.fit(next_observation, envs, values)
        self._action.fit(action, envs, values)
        if self._weights:
            self._fit_vector_reward(reward, self._weights, envs, values)
        else:
            values[REWARD] = floats(reward, "reward", self._width, envs)
        is_one = self._width == 1 and type(discount) in PLAIN_NUMBERS and discount == 1
        if envs is None and (is_one or discount is self._ones):
            values[DISCOUNT] = self._ones  # Callers test `is self._ones` to skip a search for 0.
        else:
            values[DISCOUNT] = floats(discount, "discount", self._width, envs)
        return values

    def _fit_vector_reward(
        self, reward: Any, weights: Weights, envs: Array | None, values: Values
    ) -> None:
        array, wanted = as_array(reward, "reward"), (*self._leading, len(weights))
        if array.shape != wanted:
            raise ValueError(
                f"reward_weights has {counted(len(weights), 'weight')}, so 'reward' must have the "
                f"shape {list(wanted)}, not {list(array.shape)}. Its last axis is the objectives."
            )
        self._objectives.fit(array, envs, values)
        values[REWARD] = weighted_reward(values[OBJECTIVES], weights)

    def _take_final_observations(
        self, infos: Infos, envs: Array, resets: Array | None, values: Values
    ) -> dict[int, Mapping[str, Any]]:
        """Puts final observations in the resets' place in `values`. Returns final infos by row."""
        if self._tracker.autoreset != SAME_STEP:
            if name := infos.name_of_final_observation():
                raise ValueError(f"info has {name!r}, so pass autoreset='same_step'.")
            return {}
        ended = np.zeros(len(envs), bool) if resets is None else resets[envs]
        if infos.name_of_final_observation():
            for env in envs[~ended].tolist():
                if infos.has_final_observation(env):
                    raise ValueError(
                        f"info has a final observation for {self._place(env)}, whose episode "
                        "goes on. Pass both terminated= and truncated=."
                    )
        finals: dict[int, Mapping[str, Any]] = {}
        for row in np.flatnonzero(ended).tolist():
            final: Values = {}
            observation, info = vector_steps.final_step(infos.of(envs[row]))
            self._final_observation.fit(observation, None, final)
            for path, value in final.items():
                if not finals:  # The rows may be the caller's own arrays.
                    values[path] = values[path].copy()
                values[path][row : row + 1] = value
            finals[row] = info
        return finals

    def _episode_infos(self, episode_info: Any, envs: Array) -> list[dict[str, Any]]:
        infos = self._infos(episode_info, "episode_info", None)
        copies = [savable_copy(infos.of(env)) for env in envs]
        if self._num_envs and any(ENVIRONMENT in info for info in copies):
            raise ValueError(f"'episode_info:{ENVIRONMENT}' is a reserved name.")
        return copies


def _infos_by_row(infos: Infos, envs: Array, finals: Mapping[int, Any]) -> list[Mapping[str, Any]]:
    return [finals[row] if row in finals else infos.of(env) for row, env in enumerate(envs)]


def _either(first: Array | None, second: Array | None) -> Array | None:
    if first is None or second is None:
        return second if first is None else first
    return first | second
