"""The info dicts of collected steps, checked as they come so that stacking them can't fail."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rwrl_data.core.presence import mask_path, stack_infos
from rwrl_data.store.layout import Leaf
from rwrl_data.support import nests
from rwrl_data.support.arrays import TEXT, Array, as_array, blank, cast
from rwrl_data.support.json_values import from_json, to_json
from rwrl_data.support.nests import Path

Info = dict[Path, Array]
POLICY_STATE = "policy_state"


@dataclasses.dataclass(frozen=True)
class InfoKeys:
    """The keys met so far. They are kept after `take`, so that later episodes have them too."""

    blanks: Info
    optional: frozenset[Path]
    declared: frozenset[Path]  # These keep their dtype; the others widen as their values need.
    any_step: bool = False

    @classmethod
    def of(cls, extras: Mapping[str, Any]) -> "InfoKeys":
        """The keys of an example's extras, in which KEY_present marks KEY as optional."""
        leaves = _leaves(extras)
        optional = frozenset(path for path in leaves if mask_path(path) in leaves)
        masks = set(map(mask_path, optional))
        blanks = {p: _blank(x.shape, x.dtype) for p, x in leaves.items() if p not in masks}
        return cls(blanks, optional, frozenset(blanks))

    def admit(self, infos: Sequence[Mapping[str, Any]]) -> tuple["InfoKeys", list[Info]]:
        """The keys after these steps, and copies of the steps' values."""
        if self.any_step and not self.blanks and not any(infos):
            return self, [{}] * len(infos)
        blanks, copies = dict(self.blanks), [_leaves(info) for info in infos]
        for info in copies:
            for path, value in info.items():
                known = blanks.setdefault(path, _blank(value.shape, value.dtype))
                dtype = known.dtype
                if path not in self.declared and TEXT not in (dtype, value.dtype):
                    dtype = np.promote_types(dtype, value.dtype)
                    blanks[path] = _blank(known.shape, dtype)
                info[path] = cast(value, known.shape, dtype, _name(path)).copy()
        new = blanks.keys() - self.blanks.keys()
        optional = self.optional.union(
            new if self.any_step else (), *(blanks.keys() - info.keys() for info in copies)
        )
        keys = InfoKeys(blanks, optional, self.declared, self.any_step or bool(copies))
        if new or optional != self.optional:
            for path in new:
                if path[0] in (POLICY_STATE, f"next_{POLICY_STATE}"):
                    raise ValueError(f"{_name(path)!r} is a reserved name. Pass {path[0]}= itself.")
            keys.stack([])  # Names may clash.
        return keys, copies

    def stack(self, infos: Sequence[Info]) -> Info:
        """A column for every key met so far, and for every optional key's mask."""
        required = {path: x for path, x in self.blanks.items() if path not in self.optional}
        # Two dummy steps, one with all keys and one without the optional ones, force every column.
        steps = [nests.unflatten(info.items()) for info in (self.blanks, required, *infos)]
        return {path: x[2:] for path, x in nests.flatten(stack_infos(steps)).items()}


def stored_columns(infos: Sequence[Mapping[str, Any]], leaves: Mapping[Path, Leaf]) -> Info:
    """The steps' values of these extras, for a store whose leaves are settled.

    Other keys are left out. A key may be absent only where the leaves have its mask.
    """
    columns = {}
    masks = {mask_path(path) for path in leaves}
    for path in leaves.keys() - masks:
        leaf, name = leaves[path], _name(path[1:])
        values = [_value_or_none(info, path[1:]) for info in infos]
        is_present = np.array([value is not None for value in values], bool)
        if mask_path(path) in leaves:
            columns[mask_path(path)] = is_present.astype(leaves[mask_path(path)].dtype)
        elif not is_present.all():
            raise ValueError(
                f"{name!r} is missing. If some steps lack it, give the buffer's example the extra "
                f"{mask_path(path)[-1]!r}: False beside it. If this is a vector environment's "
                "reset, pass its autoreset= mode."
            )
        column = columns[path] = _blank((len(infos), *leaf.shape), leaf.dtype)
        for row in np.flatnonzero(is_present).tolist():
            column[row, ...] = cast(values[row], leaf.shape, leaf.dtype, name)
    return columns


def savable_copy(episode_info: Mapping[str, Any]) -> dict[str, Any]:
    """With arrays for tensors. What can't be saved is refused now."""
    if not episode_info:
        return {}
    plain = nests.map_leaves(
        lambda x: as_array(x, "episode_info") if hasattr(x, "__array__") else x, episode_info
    )
    return dict(from_json(to_json(plain, "episode_info")))


def _value_or_none(info: Any, keys: Path) -> Any:
    for key in keys:
        info = info.get(key) if isinstance(info, Mapping) else None
    return info


def _leaves(info: Mapping[str, Any]) -> Info:
    return {p: as_array(x, _name(p)) for p, x in nests.flatten(info).items() if x is not None}


def _blank(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    return np.full(shape, blank(dtype), dtype)


def _name(path: Path) -> str:
    return nests.path_name(("info", *path))
