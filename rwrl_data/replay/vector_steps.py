"""The conventions of vector environments: batched infos and automatic resets."""

from collections.abc import Mapping, Sequence
from typing import Any

from rwrl_data.support.errors import unknown_name

NEXT_STEP, SAME_STEP, DISABLED = "next_step", "same_step", "disabled"


def autoreset_mode(mode: Any) -> str:
    """One of the three names, also for a member of Gymnasium's `AutoresetMode`."""
    name = str(getattr(mode, "name", mode)).lower()
    if name not in (NEXT_STEP, SAME_STEP, DISABLED):
        raise unknown_name("autoreset mode", mode, (NEXT_STEP, SAME_STEP, DISABLED))
    return name


def split_infos(infos: Any, num_envs: int, name: str) -> list[Mapping[str, Any]]:
    """A dict for each environment, from a list of them or from one dict of batched values."""
    if infos is None:
        return [{}] * num_envs
    if isinstance(infos, Mapping):
        return [_share(infos, env, num_envs, name) for env in range(num_envs)]
    if not isinstance(infos, Sequence) or not all(isinstance(x, Mapping | None) for x in infos):
        raise TypeError(f"{name} must be a dict, or a list with a dict for each environment.")
    if len(infos) != num_envs:
        raise ValueError(f"{name} has {len(infos)} dicts for {num_envs} environments.")
    return [info or {} for info in infos]


def _share(infos: Mapping[str, Any], env: int, num_envs: int, name: str) -> dict[str, Any]:
    def item(key: str) -> Any:
        values = infos[key]
        listed = isinstance(values, list) or getattr(values, "ndim", 0) > 0
        if not listed or len(values) != num_envs:
            raise ValueError(f"'{name}:{key}' needs a value for each of {num_envs} environments.")
        return values[env]

    share = {}
    for key, values in infos.items():
        # Gymnasium marks the environments that have KEY in a mask named _KEY.
        is_mask = str(key).startswith("_") and key[1:] in infos
        if not is_mask and (f"_{key}" not in infos or item(f"_{key}")):
            nested = isinstance(values, Mapping)
            share[key] = _share(values, env, num_envs, f"{name}:{key}") if nested else item(key)
    return share
