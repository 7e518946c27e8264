"""robomimic: a group under `data` for each demonstration, and the splits under `mask`.

LIBERO has the same layout, but its script stores the observation that comes *after* each action.
"""

import contextlib
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from rwrl_data.files.bad_content import wrap_errors
from rwrl_data.files.container import Container, StoredArray, claimed_bytes
from rwrl_data.files.frames.frames import joined
from rwrl_data.formats.arrays.columns import Columns, breaks_in, take_finals
from rwrl_data.formats.arrays.grouped import Group, GroupedEpisodes, Opened, ending_of
from rwrl_data.formats.arrays.names import standard_name
from rwrl_data.formats.arrays.reader import ArrayReader, Part
from rwrl_data.formats.arrays.sources import ArraySource, natural_order
from rwrl_data.formats.reader import Reader
from rwrl_data.formats.renaming import format_advice, is_named, rename_advice, rename_keys
from rwrl_data.store.catalog import Entry, RawEpisode
from rwrl_data.store.layout import DISCOUNT, REWARD
from rwrl_data.support import limits
from rwrl_data.support.arrays import Array, as_array, rows_differ
from rwrl_data.support.errors import DataError, counted, unknown_name
from rwrl_data.support.nests import Path

_ROLES = {
    "obs": "observations",
    "next_obs": "next_observations",
    "actions": "actions",
    "rewards": "rewards",
    "dones": "dones",
}
_SCENE = "model_file"  # Tens of kilobytes of XML for each demonstration.
_LIBERO_ATTRIBUTES = {"bddl_file_name", "problem_info"}
_AFTER_THE_ACTION = ("extras", "robot_states")  # In LIBERO, like the observation.


class Robomimic(ArrayReader):
    name, title, boundaries = "robomimic", "robomimic", "one a demonstration"
    looks_like = "an HDF5 file with data/demo_0"
    takes = frozenset({"rename", "split"})
    allows_inner_terminals = True  # `dones` is set on every step that ends in success.

    @classmethod
    def recognises(cls, source: ArraySource, names: Collection[str]) -> bool:
        if "data" not in source.names or "actions" in map(standard_name, names):
            return False
        with source.open() as container:
            return any(name.startswith("demo") for name in container.names("data"))

    def parts_of(self, sources: Sequence[ArraySource]) -> Sequence[Part]:
        varying = _extras_of_varying_shape(sources, self.request.options.rename or ())
        return [_Demonstrations(self, x, varying, is_alone=len(sources) == 1) for x in sources]


class Libero(Robomimic):
    """Only `format=` chooses it: regenerated copies look the same, and have robomimic's rows."""

    name, title = "libero", "LIBERO"
    looks_like = "robomimic's layout, with format='libero'"

    @classmethod
    def recognises(cls, source: ArraySource, names: Collection[str]) -> bool:
        return False


class _Demonstrations(GroupedEpisodes):
    """`varying` are the arrays that go into each episode's info."""

    def __init__(
        self, reader: Reader, source: ArraySource, varying: Collection[str], is_alone: bool
    ) -> None:
        split, self._varying = reader.request.options.split, varying
        self.spare_rows = int(isinstance(reader, Libero))
        with source.open() as container:
            names, attributes = container.names("data"), container.attributes("data")
            splits = container.names("mask") if "mask" in source.names else []
            listed = _listed(container, split, source.name) if split in splits else set(names)
        reader.splits = {**reader.splits, **dict.fromkeys(splits)}
        if split is not None and split not in splits:
            raise unknown_name(f"split of {source.name}:", split, splits)
        if absent := sorted(listed - set(names), key=natural_order):
            lacks = (
                f"{source.name} lacks {len(absent):,} of the {counted(len(listed), 'demo')} of "
                f"the split {split!r}, such as {absent[0]!r}"
            )
            if len(absent) == len(listed):
                raise DataError(f"{lacks}.")
            if not reader.request.options.allow_missing or reader.request.on_fault:
                reader.request.warn(
                    f"{lacks}. The others are read; allow_missing=True (--allow-missing) says "
                    "that this is meant."
                )
        chosen = sorted(listed & set(names), key=natural_order)
        is_libero = isinstance(reader, Libero) or bool(attributes.keys() & _LIBERO_ATTRIBUTES)
        self._may_be_shifted = is_libero and reader.request.options.format is None
        self._info = _instruction_in(attributes)
        if source.file and (is_libero or not is_alone):
            self._info["file"] = source.file.name
        super().__init__(reader, source.name, [Group(source, f"data/{name}") for name in chosen])
        self.metadata = {"robomimic": attributes} if attributes else {}
        self.losses = [
            *self.losses,
            f"Each demonstration's {_SCENE!r} is left out.",
            *(f"{name!r} varies in shape, so it is in each episode's info." for name in varying),
            *["Each first action is left out: its observation isn't stored."] * self.spare_rows,
        ]

    def arrays_of(self, container: Container, group: Group) -> Mapping[str, StoredArray]:
        return {k: x for k, x in container.arrays(group.name).items() if k not in self._varying}

    def columns_of(self, arrays: Mapping[str, StoredArray], place: str) -> Columns:
        rename = _with_next_observations(self.request.options.rename or {}, arrays)
        names = {x.partition("/")[0] for x in rename_keys(arrays, rename)}
        # As it is recorded, a file has only the simulator's states.
        roles = {"states": "observations"} | _ROLES if "obs" not in names else _ROLES
        columns = Columns(
            arrays,
            roles,
            place,
            self.request,
            ["dones"],
            ("observations", "actions"),
            rename=rename,
        )
        columns.warn_of(columns.doubtful_keys(), self.name, {"dones": "is 1 where a step ends it"})
        guesses = {
            "obs": ("the simulator's 'states' are the observations", "obs" not in names),
            "rewards": ("they are 0", REWARD not in columns.paths.values()),
            "dones": ("every demonstration is taken to be truncated", "dones" not in names),
        }
        for name, (guess, applies) in guesses.items():
            if applies and not is_named(self.request, name):
                self.request.warn(
                    f"{self.name} has no {name!r}, so {guess}. Name another array with rename= "
                    "(--rename), or add them with robomimic's dataset_states_to_obs.py."
                )
        if self.spare_rows and (columns.has_next_observations or "obs" not in names):
            raise DataError(f"{place} is not LIBERO's, which has 'obs' and no 'next_obs'.")
        if self._may_be_shifted and not columns.has_next_observations:
            self.request.warn(
                f"{self.request.name} is LIBERO's, whose script stores the observation after each "
                "action. As it is read now, each action is paired with its own result. To pair it "
                f"with the observation before it, pass {format_advice('libero')}. For a "
                f"regenerated copy, which is right as it is, pass {format_advice('robomimic')}."
            )
        return columns

    def read(self, episode: Opened) -> RawEpisode:
        group, container, arrays, columns, rows = episode
        info = container.attributes(group.name, skipped=[_SCENE]) | columns.read_facts(arrays)
        if (stated := info.pop("num_samples", rows)) != rows:
            raise ValueError(f"'num_samples' is {stated!r}, but the arrays have {rows:,} rows.")
        leaves = columns.read(arrays, 0, rows)
        # Only for a warning, images that stay in the file aren't worth reading.
        if len(breaks_in({path: x for path, x in leaves.items() if isinstance(x, np.ndarray)})):
            self.request.warn(
                f"{self.name}: 'next_obs' is not always the next row of 'obs', which is what "
                "transitions get. To keep it as an extra, pass rename={'next_obs': "
                "'infos/next_obs'} (--rename next_obs=infos/next_obs)."
            )
        finals = take_finals(leaves, slice(-1, None))
        if (dones := self.flags(episode, "dones")) is not None:
            leaves[DISCOUNT][dones] = 0
            self._warn_of_time_limit(leaves, finals)
        if self.spare_rows:
            leaves = {path: _realigned(path, values) for path, values in leaves.items()}
        else:
            leaves |= {path: joined(leaves[path], x) for path, x in finals.items()}
        info |= {**self._varying_arrays(episode), **self._info}
        info["demo"] = group.name.removeprefix("data/")
        has_final, ending = bool(finals or self.spare_rows), ending_of(leaves[DISCOUNT])
        return leaves, Entry(rows - self.spare_rows, ending, 0, has_final, info)

    def _warn_of_time_limit(
        self, leaves: Mapping[Path, Array], finals: Mapping[Path, Array]
    ) -> None:
        """robomimic's D4RL converter sets the last `dones`, and repeats the last observation."""
        if not finals or leaves[DISCOUNT][-1] or is_named(self.request, "dones"):
            return
        pairs = ((np.asarray(leaves[path][-1:]), np.asarray(x)) for path, x in finals.items())
        if not any(rows_differ(*pair).any() for pair in pairs):
            self.request.warn(
                f"{self.name}: a demonstration's last 'dones' is 1 while its 'next_obs' equals its "
                "'obs', as in files converted from D4RL. It is taken to terminate, but may be a "
                f"time limit. If so, pass {rename_advice(self.request, 'dones', 'infos/dones')}. "
                f"If it does terminate, pass {rename_advice(self.request, 'dones', 'dones')}."
            )

    def _varying_arrays(self, episode: Opened) -> dict[str, Array]:
        container, group = episode.container, episode.group
        if not self._varying:
            return {}
        arrays = container.arrays(group.name, {*self._varying} & {*container.names(group.name)})
        limits.RECORD_BYTES.check(sum(map(claimed_bytes, arrays.values())), group.place)
        found = {key: as_array(array[()], key) for key, array in arrays.items()}
        is_shifted = self.spare_rows and all(x.shape[:1] == (episode.rows,) for x in found.values())
        return {k: _realigned(("extras", k), x) for k, x in found.items()} if is_shifted else found


def _with_next_observations(rename: Mapping[str, str], keys: Collection[str]) -> dict[str, str]:
    """A leaf of `obs` that is renamed takes its twin in `next_obs` along."""
    twins = {
        f"next_{old}": f"next_{new}" if new.partition("/")[0] == "obs" else f"infos/next_{old}"
        for old, new in rename.items()
        if old.startswith("obs/") and any(f"{key}/".startswith(f"next_{old}/") for key in keys)
    }
    return dict(rename) if "next_obs" in rename else {**twins, **rename}


def _realigned(path: Path, rows: Array) -> Array:
    """LIBERO's row t holds action t and its result, so pair observation t with action t + 1."""
    if path[0] == "observation":
        return rows
    return rows[:-1] if path == _AFTER_THE_ACTION else rows[1:]


def _instruction_in(attributes: Mapping[str, Any]) -> dict[str, Any]:
    with contextlib.suppress(KeyError, TypeError, ValueError):  # It stays in the metadata anyway.
        text = "".join(json.loads(attributes["problem_info"])["language_instruction"])
        return {"instruction": text}
    return {}


def _extras_of_varying_shape(sources: Sequence[ArraySource], renamed: Collection[str]) -> list[str]:
    """Such as `states`, whose width depends on the objects in each scene."""
    shapes: dict[str, set[tuple[int, ...]]] = {}
    for source in sources:
        with source.open() as container:
            for demo in container.names("data"):
                # Reading meets any fault again.
                with contextlib.suppress(DataError), wrap_errors(demo):
                    if "obs" not in (names := container.names(group := f"data/{demo}")):
                        continue  # Its `states` are the observations.
                    extras = [name for name in names if name not in (*_ROLES, *renamed)]
                    for key in (arrays := container.arrays(group, extras)).keys() & extras:
                        shapes.setdefault(key, set()).add(arrays[key].shape[1:])
    return sorted(key for key, found in shapes.items() if len(found) > 1)


def _listed(container: Container, split: str, file_name: str) -> set[str]:
    names = container.arrays("mask", [split])[split]
    limits.RECORD_BYTES.check(claimed_bytes(names), f"{file_name}: the split {split!r}")
    return set(as_array(names[()], split).ravel().tolist())
