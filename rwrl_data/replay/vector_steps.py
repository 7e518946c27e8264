"""The conventions of vector environments: batched infos and automatic resets."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import gymnasium

from rwrl_data.support.errors import unknown_name

_MODES = "next_step", "same_step", "same_step_without_final", "disabled"
NEXT_STEP, SAME_STEP, WITHOUT_FINAL, DISABLED = _MODES

# Gymnasium 1, Gymnasium 0.29, Stable-Baselines3.
_FINAL_OBSERVATIONS = ("final_obs", "final_observation", "terminal_observation")
TIME_LIMIT = "TimeLimit.truncated"
FINAL_STEP_KEYS = frozenset({*_FINAL_OBSERVATIONS, TIME_LIMIT, "final_info", "episode"})


def autoreset_mode(mode: Any) -> str:
    """The name of a mode, of a member of Gymnasium's `AutoresetMode`, or of an environment's."""
    if isinstance(mode, gymnasium.vector.VectorEnv):
        # Gymnasium 1.1 and 1.2 share `metadata` between environments, so the attribute comes
        # first. Earlier versions have neither, and one fixed mode.
        fixed = SAME_STEP if gymnasium.__version__.startswith("0.") else NEXT_STEP
        stated = getattr(mode.unwrapped, "autoreset_mode", None)
        mode = stated or mode.unwrapped.metadata.get("autoreset_mode", fixed)
    elif hasattr(mode, "env_method"):  # Stable-Baselines3's VecEnv.
        mode = SAME_STEP
    if (name := str(getattr(mode, "name", mode)).lower()) not in _MODES:
        raise unknown_name("autoreset mode", mode, _MODES)
    return name


class Infos:
    """A dict for each environment, given as a list of them or as one dict of batched values.

    Args:
        keys: of a batched dict, only these are split by environment. None means all.
        batched_before: the keys that have come with a value for each environment. It is added to.
    """

    def __init__(
        self,
        given: Any,
        name: str,
        num_envs: int | None,
        keys: Collection[str] | None,
        batched_before: set[str],
    ) -> None:
        self._name, self._count = name, num_envs or 1
        self._keys, self._batched_before = keys, batched_before
        self._batched: Mapping[str, Any] = {}
        self._listed: Sequence[Mapping[str, Any] | None] = ()
        if given is None:
            return
        if type(given) is dict or isinstance(given, Mapping):
            self._batched, self._listed = (given, ()) if num_envs else ({}, [given])
        elif num_envs is None:
            raise TypeError(f"{name} must be a dict, not {type(given).__name__}.")
        elif not isinstance(given, Sequence) or not all(
            type(x) is dict or isinstance(x, Mapping | None) for x in given
        ):
            raise TypeError(f"{name} must be a dict, or a list with a dict for each environment.")
        elif len(given) != num_envs:
            raise ValueError(f"{name} has {len(given)} dicts for {num_envs} environments.")
        else:
            self._listed = given

    def of(self, env: int) -> Mapping[str, Any]:
        if self._listed:
            return self._listed[env] or {}
        return self._share(self._batched, env, self._name, self._keys)

    def name_of_final_observation(self) -> str | None:
        """The key under which some environment has a final observation, if any has."""
        for info in self._listed or (self._batched,):
            for name in _FINAL_OBSERVATIONS if info else ():
                if info and info.get(name) is not None:
                    return name
        return None

    def has_final_observation(self, env: int) -> bool:
        if self._listed:
            return any(self.of(env).get(name) is not None for name in _FINAL_OBSERVATIONS)
        # Without its mask, a batched array may be stale in the rows that didn't end.
        masks = (self._batched.get(f"_{name}") for name in _FINAL_OBSERVATIONS)
        return any(mask is not None and mask[env] for mask in masks)

    def _share(
        self, infos: Mapping[str, Any], env: int, name: str, keys: Collection[str] | None = None
    ) -> dict[str, Any]:
        """One environment's values."""

        def item(key: str) -> Any:
            values, full_name = infos[key], f"{name}:{key}"
            is_single = not isinstance(values, list | tuple) and getattr(values, "ndim", 0) == 0
            # One value holds for all environments. After one for each, it is more likely their sum.
            if is_single and full_name not in self._batched_before:
                return values
            if is_single or isinstance(values, tuple) or len(values) != self._count:
                raise ValueError(
                    f"'{full_name}' needs a value for each of {self._count} environments."
                )
            self._batched_before.add(full_name)
            return values[env]

        share = {}
        for key, values in infos.items():
            if keys is not None and key not in keys:
                continue
            # Gymnasium marks the environments that have KEY in a mask named _KEY.
            is_mask = str(key).startswith("_") and key[1:] in infos
            if not is_mask and (f"_{key}" not in infos or item(f"_{key}")):
                nested = isinstance(values, Mapping)
                share[key] = self._share(values, env, f"{name}:{key}") if nested else item(key)
        return share


class InfosByTime(Infos):
    """The infos of a rollout, whose row t·width + e stands for an environment."""

    def __init__(self, steps: Sequence[Infos], width: int) -> None:
        self._steps, self._count = steps, width

    def of(self, env: int) -> Mapping[str, Any]:
        return self._steps[env // self._count].of(env % self._count)

    def name_of_final_observation(self) -> str | None:
        return next(filter(None, (x.name_of_final_observation() for x in self._steps)), None)

    def has_final_observation(self, env: int) -> bool:
        step = self._steps[env // self._count]
        return bool(step.name_of_final_observation()) and step.has_final_observation(
            env % self._count
        )


def final_step(info: Mapping[str, Any]) -> tuple[Any, Mapping[str, Any]]:
    """The observation and the info of an episode's last step, from a step that also reset."""
    name = next((x for x in _FINAL_OBSERVATIONS if info.get(x) is not None), None)
    if name is None:
        raise ValueError(
            "An episode ended, but 'info:final_obs' is missing. With autoreset='same_step', pass "
            f"info=, with the last observation as one of {', '.join(_FINAL_OBSERVATIONS)}. If the "
            f"environment gives none, pass autoreset={WITHOUT_FINAL!r}."
        )
    if name == "terminal_observation":  # Stable-Baselines3 keeps the reset's info apart.
        return info[name], {key: value for key, value in info.items() if key != name}
    # The rest is the reset's, but for what the vector RecordEpisodeStatistics adds afterwards.
    statistics = {"episode": info["episode"]} if "episode" in info else {}
    return info[name], {**statistics, **(info.get("final_info") or {})}


def is_time_limit(info: Mapping[str, Any]) -> bool:
    """Where one `done` stands for both endings, as in old Gym, this tells them apart."""
    return bool(info.get(TIME_LIMIT, False))
