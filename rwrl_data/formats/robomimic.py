"""robomimic: a group under `data` for each demonstration, and the splits under `mask`."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from rwrl_data.files.container import Container, StoredArray, claimed_bytes
from rwrl_data.formats.arrays.columns import Columns, breaks_in, take_finals
from rwrl_data.formats.arrays.grouped import Group, GroupedEpisodes, Opened, ending_of
from rwrl_data.formats.arrays.names import standard_name
from rwrl_data.formats.arrays.reader import ArrayReader, Part
from rwrl_data.formats.arrays.sources import ArraySource, natural_order
from rwrl_data.formats.reader import Reader
from rwrl_data.formats.renaming import rename_keys
from rwrl_data.store.catalog import Entry, RawEpisode
from rwrl_data.store.layout import DISCOUNT, REWARD
from rwrl_data.support import limits
from rwrl_data.support.arrays import as_array
from rwrl_data.support.errors import DataError, counted, unknown_name

_ROLES = {
    "obs": "observations",
    "next_obs": "next_observations",
    "actions": "actions",
    "rewards": "rewards",
    "dones": "dones",
}
_SCENE = "model_file"  # Tens of kilobytes of XML for each demonstration.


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
        return [_Demonstrations(self, source) for source in sources]


class _Demonstrations(GroupedEpisodes):
    def __init__(self, reader: Reader, source: ArraySource) -> None:
        split = reader.request.options.split
        with source.open() as container:
            names, attributes = container.names("data"), container.attributes("data")
            splits = container.names("mask") if "mask" in source.names else []
            listed = _listed(container, split, source.name) if split in splits else set(names)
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
        super().__init__(reader, source.name, [Group(source, f"data/{name}") for name in chosen])
        self.metadata = {"robomimic": attributes} if attributes else {}
        self.losses = [*self.losses, f"Each demonstration's {_SCENE!r} is left out."]

    def columns_of(self, arrays: Mapping[str, StoredArray], place: str) -> Columns:
        names = {x.partition("/")[0] for x in rename_keys(arrays, self.request.options.rename)}
        # As it is recorded, a file has only the simulator's states.
        roles = {"states": "observations"} | _ROLES if "obs" not in names else _ROLES
        columns = Columns(
            arrays, roles, place, self.request, ["dones"], ("observations", "actions")
        )
        columns.warn_of(columns.doubtful_keys(), self.name, {"dones": "is 1 where a step ends it"})
        guesses = {
            "obs": ("the simulator's 'states' are the observations", "obs" not in names),
            "rewards": ("they are 0", REWARD not in columns.paths.values()),
            "dones": ("every demonstration is taken to be truncated", "dones" not in names),
        }
        for name, (guess, applies) in guesses.items():
            if applies:
                self.request.warn(
                    f"{self.name} has no {name!r}, so {guess}. Name another array with rename= "
                    "(--rename), or add them with robomimic's dataset_states_to_obs.py."
                )
        return columns

    def read(self, episode: Opened) -> RawEpisode:
        group, container, arrays, columns, rows = episode
        info = container.attributes(group.name, skipped=[_SCENE]) | columns.read_facts(arrays)
        if (stated := info.pop("num_samples", rows)) != rows:
            raise ValueError(f"'num_samples' is {stated!r}, but the arrays have {rows:,} rows.")
        leaves = columns.read(arrays, 0, rows)
        if len(breaks_in(leaves)):
            self.request.warn(
                f"{self.name}: 'next_obs' is not always the next row of 'obs', which is what "
                "transitions get. To keep it as an extra, pass rename={'next_obs': "
                "'infos/next_obs'} (--rename next_obs=infos/next_obs)."
            )
        finals = take_finals(leaves, slice(-1, None))
        leaves |= {path: np.concatenate([leaves[path], final]) for path, final in finals.items()}
        if (dones := self.flags(episode, "dones")) is not None:
            leaves[DISCOUNT][dones] = 0
        info["demo"] = group.name.removeprefix("data/")
        return leaves, Entry(rows, ending_of(leaves[DISCOUNT]), 0, bool(finals), info)


def _listed(container: Container, split: str, file_name: str) -> set[str]:
    names = container.arrays("mask", [split])[split]
    limits.RECORD_BYTES.check(claimed_bytes(names), f"{file_name}: the split {split!r}")
    return set(as_array(names[()], split).ravel().tolist())
