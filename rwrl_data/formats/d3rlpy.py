"""d3rlpy's dumps: flat arrays up to release 1, and arrays for each episode from release 2."""

import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from rwrl_data.files.container import Container, StoredArray, claimed_bytes
from rwrl_data.formats.arrays.columns import Columns
from rwrl_data.formats.arrays.flags import Cuts, flagged_rows, scan
from rwrl_data.formats.arrays.flat import Alignment, FlatFile
from rwrl_data.formats.arrays.grouped import Group, GroupedEpisodes, Opened, ending_of
from rwrl_data.formats.arrays.names import standard_name
from rwrl_data.formats.arrays.reader import ArrayReader, Part, top_names
from rwrl_data.formats.arrays.sources import ArraySource
from rwrl_data.formats.reader import Reader
from rwrl_data.formats.renaming import format_advice
from rwrl_data.store.catalog import TERMINATED, TRUNCATED, Entry, RawEpisode
from rwrl_data.store.layout import DISCOUNT, REWARD
from rwrl_data.support import limits
from rwrl_data.support.arrays import as_array
from rwrl_data.support.errors import DataError

_STEPS = ("observations", "actions", "rewards")
_FLAGS = ("terminals", "episode_terminals")
_SETTINGS = ("version", "discrete_action", "create_mask", "mask_size")
_INDEX = {"columns", "num_episodes"}


class D3rlpy(ArrayReader):
    name, title = "d3rlpy", "d3rlpy"
    looks_like = "the HDF5 file of a dataset or replay buffer"

    @classmethod
    def recognises(cls, source: ArraySource, names: Collection[str]) -> bool:
        if set(names) >= _INDEX or "create_mask" in names:
            return True
        is_dump = "episode_terminals" in names or "discrete_action" in names
        others = {standard_name(name) for name in names} & {"timeouts", "next_observations"}
        return is_dump and not others and {*_STEPS, "terminals"} <= set(names)

    def parts_of(self, sources: Sequence[ArraySource]) -> Sequence[Part]:
        is_flat = not set(sources[0].names) >= _INDEX
        self.boundaries = "at episode_terminals" if is_flat else "as d3rlpy stores them"
        return [_Episodes(self, x) if set(x.names) >= _INDEX else self._flat(x) for x in sources]

    def _flat(self, source: ArraySource) -> FlatFile:
        request, place = self.request, source.name
        roles = {name: name for name in (*_STEPS, *_FLAGS, *_SETTINGS)}
        with source.open() as container:
            arrays = container.arrays()
            columns = Columns(arrays, roles, place, request, _FLAGS, (*_STEPS, "terminals"))
            cuts = Cuts.merged(
                *(
                    Cuts.at(flagged_rows(arrays[key], key, place, self.fault), ending)
                    for role, ending in zip(_FLAGS, (TERMINATED, TRUNCATED), strict=True)
                    if (key := columns.by_role.get(role))
                )
            )
            [rewards] = [arrays[key] for key, path in columns.paths.items() if path == REWARD]
            alignment = self._alignment(source, rewards, cuts)
            part = FlatFile(source, arrays, columns, cuts, request, alignment)
        columns.warn_of(columns.doubtful_keys(), place, {})
        return part

    def _alignment(self, source: ArraySource, rewards: StoredArray, cuts: Cuts) -> Alignment:
        """Release 1 moved each reward to its action's row, and began to write a `version`."""
        names = top_names(source, self.request)
        if "version" in names or not names & set(_SETTINGS):
            return Alignment.STEPS
        first_rows = np.append(0, cuts.last_rows + 1)
        if not any(
            np.nan_to_num(x[first_rows[(first_rows >= at) & (first_rows < at + len(x))] - at]).any()
            for at, x in scan(rewards)
        ):
            return Alignment.REWARD_AFTER
        doubt = (
            f"{source.name} has no 'version', like d3rlpy 0.x's files, where an action's reward is "
            "in the row after it. But episodes have rewards in their first rows."
        )
        in_own_row = format_advice("d4rl")
        if "create_mask" in names or self.request.options.format is not None:
            self.request.warn(
                f"{doubt} Those are left out. If each is in its action's row, pass {in_own_row}."
            )
            return Alignment.REWARD_AFTER
        self.request.warn(
            f"{doubt} So each is taken to be in its action's row. If it is, pass {in_own_row}; if "
            f"not, {format_advice(self.name)}."
        )
        return Alignment.STEPS


class _Episodes(GroupedEpisodes):
    """COLUMN_N is of episode N. For a tuple of observations there are COLUMN_N_0 and so on."""

    def __init__(self, reader: Reader, source: ArraySource) -> None:
        with source.open() as container:
            index = container.arrays(names={*_INDEX, "version"} & set(source.names))
            limits.RECORD_BYTES.check(sum(map(claimed_bytes, index.values())), source.name)
            stated = {key: as_array(array[()], key).tolist() for key, array in index.items()}
            count = int(stated["num_episodes"])
            pattern = "|".join(re.escape(column) for column in stated["columns"])
        if not str(version := stated.get("version", "2.")).startswith("2."):
            raise DataError(f"{source.name} has d3rlpy's version {version!r}; only 2.x is read.")
        # For each episode, its stored names and their keys among its arrays.
        self._keys: dict[str, dict[str, str]] = {}
        for name in set(source.names) - index.keys():
            if found := re.fullmatch(f"({pattern})_([0-9]+)(?:_([0-9]+))?", name):
                key = found[1] if found[3] is None else f"{found[1]}/{found[3]}"
                self._keys.setdefault(f"episode {found[2]}", {})[name] = key
            else:
                reader.request.warn(f"{source.name}: {name!r} is in no column, and is left out.")
        if count != len(self._keys):
            raise DataError(
                f"{source.name}: 'num_episodes' is {count:,}, but it holds {len(self._keys):,}."
            )
        super().__init__(reader, source.name, [Group(source, f"episode {n}") for n in range(count)])

    def arrays_of(self, container: Container, group: Group) -> Mapping[str, StoredArray]:
        keys = self._keys.get(group.name, {})
        return {keys[name]: array for name, array in container.arrays(names=keys).items()}

    def columns_of(self, arrays: Mapping[str, StoredArray], place: str) -> Columns:
        roles = {name: name for name in (*_STEPS, "terminated")}
        columns = Columns(arrays, roles, place, self.request, required=roles)
        columns.warn_of(columns.doubtful_keys(), self.name, {})
        return columns

    def read(self, episode: Opened) -> RawEpisode:
        _, _, arrays, columns, rows = episode
        leaves = columns.read(arrays, 0, rows)
        if (is_terminated := arrays[columns.by_role["terminated"]][()].item()) not in (0, 1):
            raise ValueError(f"'terminated' is {is_terminated!r}, not 0 or 1.")
        leaves[DISCOUNT][-1] = not is_terminated
        info = columns.read_facts(arrays)
        return leaves, Entry(rows, ending_of(leaves[DISCOUNT]), 0, False, info)
