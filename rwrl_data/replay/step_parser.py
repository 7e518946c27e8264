"""The one meaning of a step's arguments, for the buffer and the collector."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rwrl_data.core.samples import Transition
from rwrl_data.replay import vector_steps
from rwrl_data.replay.reset_watch import ResetWatch
from rwrl_data.replay.step_fields import (
    FLOAT32,
    Field,
    Values,
    as_transition,
    by_given_path,
    flags,
    floats,
)
from rwrl_data.replay.step_infos import POLICY_STATE, savable_copy
from rwrl_data.replay.vector_steps import DISABLED, NEXT_STEP, SAME_STEP, Infos
from rwrl_data.store.catalog import TERMINATED, TRUNCATED, UNFINISHED
from rwrl_data.store.layout import DISCOUNT, REWARD, Leaf
from rwrl_data.support.arguments import flag, optional_whole_number
from rwrl_data.support.arrays import Array
from rwrl_data.support.nests import Nest

ENVIRONMENT = "environment"  # In an episode's info: which of several it is from.
_NEXT_STATE = f"next_{POLICY_STATE}"


class Steps(NamedTuple):
    """One step of each environment that counts. All but `resets` have a row for each of `envs`."""

    envs: Array
    values: Values
    endings: Array | None  # None if every episode goes on.
    resets: Array | None  # A mask of all environments: those that now reset. None if none does.
    infos: Sequence[Mapping[str, Any]] = ()
    episode_infos: Sequence[dict[str, Any]] = ()


class StepParser:
    """Checks a step and changes nothing. Its owner stores the step, and then calls `commit`.

    Attributes:
        resetting: a mask of the environments whose next row is a reset, and no step; or None.
    """

    def __init__(self, num_envs: int | None, autoreset: Any) -> None:
        self.num_envs = optional_whole_number("num_envs", num_envs)
        self.autoreset = vector_steps.autoreset_mode(autoreset)
        self.width = self.num_envs or 1
        self.resetting: Array | None = None
        self._watch: ResetWatch | None = None
        self.has_stepped = False
        self._all = np.arange(self.width, dtype=np.int64)
        self._ones = np.ones(self.width, FLOAT32)

    def expect(self, leaves: Iterable[Leaf]) -> None:
        """Sets the leaves that steps must fit."""
        given = by_given_path(leaves)
        if self.num_envs and self.autoreset == DISABLED:
            self._watch = ResetWatch(dict.fromkeys(given.values()))

        def field(*prefix: str) -> Field:
            return Field(prefix[-1], prefix, given, self.num_envs)

        self._observation, self._next_observation = field("observation"), field("next_observation")
        self._action, self._extras = field("action"), field("extras")
        self._state, self._next_state = field("extras", POLICY_STATE), field("extras", _NEXT_STATE)
        self._final_observation = Field("info:final_obs", ("next_observation",), given, None)

    def of_transition(self, transition: Any, last: Any, active: Any) -> Steps:
        """See `ReplayBuffer.add`."""
        if type(transition) is not Transition:
            transition = as_transition(transition)
        observation, action, reward, discount, next_observation, extras = transition
        envs = self._counting(active)
        values = self._values(observation, action, reward, discount, next_observation, envs)
        self._extras.fit(extras or None, envs, values)
        resets = self._marked(last if self.num_envs else flag("last", last), "last")
        envs, endings = self._all if envs is None else envs, _endings(values, resets, envs)
        if endings is not None:
            resets = np.zeros(self.width, bool) if resets is None else resets.copy()
            resets[envs[endings == TERMINATED]] = True
        return Steps(envs, values, endings, resets)

    def of_arguments(
        self,
        observation: Nest,
        action: Nest,
        reward: Any,
        next_observation: Nest,
        terminated: Any,
        truncated: Any,
        discount: Any,
        active: Any,
        info: Any,
        policy_state: Nest,
        next_policy_state: Nest,
        episode_info: Any,
        wants_infos: bool = True,
    ) -> Steps:
        """See `Collector.add`. Splitting the info by environment is slow, and can be left out."""
        terminated = self._marked(terminated, "terminated")
        resets = _either(terminated, self._marked(truncated, "truncated"))
        picked = self._counting(active)
        envs = self._all if picked is None else picked
        discount = self._ones if discount is None else discount
        values = self._values(observation, action, reward, discount, next_observation, picked)
        self._state.fit(policy_state, picked, values)
        self._next_state.fit(next_policy_state, picked, values)
        infos = Infos(info, "info", self.num_envs)
        finals = self._take_final_observations(infos, envs, resets, values)
        if terminated is not None:
            discounts = values[DISCOUNT] = values[DISCOUNT].copy()
            for row in np.flatnonzero(terminated[envs]).tolist():
                if not vector_steps.is_time_limit(finals.get(row, {})):
                    discounts[row] = 0
        own = []
        if wants_infos:
            own = [
                finals[row] if row in finals else infos.of(envs[row]) for row in range(len(envs))
            ]
        facts = () if episode_info is None else self._episode_infos(episode_info, envs)
        return Steps(envs, values, _endings(values, resets, picked), resets, own, facts)

    def commit(self, steps: Steps) -> None:
        self.has_stepped = True
        if self.autoreset == NEXT_STEP:
            self.resetting = None if steps.resets is None else steps.resets.copy()
        elif self._watch and not self._watch.is_done:
            self._watch.see(steps.envs, steps.values, steps.resets)

    def reset(self, mask: Any) -> Array:
        """Notes that the user has reset these environments, and gives their numbers."""
        mask = flags(mask, "mask", self.width)
        if self.resetting is not None:
            self.resetting = self._marked(self.resetting & ~mask, "mask")
        return np.flatnonzero(mask)

    def _counting(self, active: Any) -> Array | None:
        """The environments whose row is a step to store. None stands for all."""
        if active is True and self.resetting is None:
            return None
        counts = flags(active, "active", self.width)
        envs = np.flatnonzero(counts if self.resetting is None else counts & ~self.resetting)
        return None if len(envs) == self.width else envs

    def _marked(self, value: Any, name: str) -> Array | None:
        """A mask of the environments. None if it marks none, as on nearly every step."""
        if value is False:
            return None
        mask = flags(value, name, self.width)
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
        values[REWARD] = floats(reward, "reward", self.width, envs)
        values[DISCOUNT] = floats(discount, "discount", self.width, envs)
        return values

    def _take_final_observations(
        self, infos: Infos, envs: Array, resets: Array | None, values: Values
    ) -> dict[int, Mapping[str, Any]]:
        """Replaces the resets' observations in `values`. Gives those rows' true infos."""
        if self.autoreset != SAME_STEP:
            if name := infos.name_of_final_observation():
                raise ValueError(f"info has {name!r}, so pass autoreset='same_step'.")
            return {}
        ended = np.zeros(len(envs), bool) if resets is None else resets[envs]
        if infos.name_of_final_observation():
            for env in envs[~ended].tolist():
                if infos.has_final_observation(env):
                    raise ValueError(
                        f"info has a final observation for environment {env}, whose episode "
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
        infos = Infos(episode_info, "episode_info", self.num_envs)
        copies = [savable_copy(infos.of(env)) for env in envs]
        if self.num_envs and any(ENVIRONMENT in info for info in copies):
            raise ValueError(f"'episode_info:{ENVIRONMENT}' is a reserved name.")
        return copies


def _either(first: Array | None, second: Array | None) -> Array | None:
    if first is None or second is None:
        return second if first is None else first
    either: Array = first | second
    return either


def _endings(values: Values, resets: Array | None, envs: Array | None) -> Array | None:
    discounts = values[DISCOUNT]
    if resets is None and np.count_nonzero(discounts) == len(discounts):
        return None
    endings = np.full(len(discounts), UNFINISHED)
    if resets is not None:
        endings[resets if envs is None else resets[envs]] = TRUNCATED
    endings[discounts == 0] = TERMINATED
    return endings
