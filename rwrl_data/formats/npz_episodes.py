"""One npz file an episode, as ExORL, DrQ-v2 and Dreamer write them.

Every array has T + 1 rows. Row t holds observation t, and the action, reward and discount that led
to it, so row 0 has placeholders for those.
"""

import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from rwrl_data.files.container import StoredArray
from rwrl_data.files.locations import Location
from rwrl_data.formats.arrays.columns import Columns
from rwrl_data.formats.arrays.grouped import Group, GroupedEpisodes, Opened, ending_of
from rwrl_data.formats.arrays.names import standard_name
from rwrl_data.formats.arrays.reader import ArrayReader, Part, top_names
from rwrl_data.formats.arrays.sources import ArraySource, is_folder, sources_of
from rwrl_data.formats.ending_keys import may_bear_on_endings
from rwrl_data.formats.renaming import format_advice, rename_keys
from rwrl_data.formats.request import Request
from rwrl_data.store.catalog import Entry, RawEpisode
from rwrl_data.store.layout import DISCOUNT, Layout
from rwrl_data.support.arrays import TEXT, Array
from rwrl_data.support.errors import DataError
from rwrl_data.support.limits import LimitError
from rwrl_data.support.nests import Path

_FLAGS = ("is_first", "is_last", "is_terminal")
_FLAGS_OF_FLAT_ARRAYS = {"terminals", "timeouts", "dones", "episode_starts"}
_ROLES = {"action": "actions", "reward": "rewards", "discount": "discounts"}
_OF_THE_ACTION = ("extras", "logprob")
_MOST_TRIED = 20


class NpzEpisodes(ArrayReader):
    name, title, boundaries = "npz_episodes", "npz episodes", "one a file"
    looks_like = "a folder with an .npz file for each episode"
    yields_to = ("shards",)
    first_reward_row = 1

    @classmethod
    def recognises(cls, source: ArraySource, names: Collection[str]) -> bool:
        standard = {standard_name(name) for name in names}
        return {"action", "reward"} <= set(names) and "next_observations" not in standard

    @classmethod
    def suggested(cls, place: Location, names_within: Sequence[str]) -> Location | None:
        # A series of files has names that differ only in their numbers, which may be hexadecimal.
        stems = [re.sub("[0-9a-f]", "", name) for name in names_within if name.endswith(".npz")]
        return place / "*.npz" if len(stems) > 1 and len(set(stems)) == 1 else None

    @classmethod
    def claims(cls, request: Request) -> bool:
        sources = sources_of(request)
        if not sources or any(x.is_hdf5 for x in sources):
            return False
        names = _names_of_an_episode(sources, request)
        if not cls.recognises(sources[0], names):
            return False
        # Flat arrays may have the same names, but then also flags of their own.
        is_flagged = set(map(standard_name, names)) & _FLAGS_OF_FLAT_ARRAYS
        is_marked = bool(names & {"discount", *_FLAGS})
        if len(sources) == 1 and not is_folder(request):
            return is_marked and not is_flagged and "step_type" not in names
        return is_marked or not is_flagged

    def check_kinds(self, sources: Sequence[ArraySource]) -> None:
        """There may be thousands. Each is checked when it is read."""

    def parts_of(self, sources: Sequence[ArraySource]) -> Sequence[Part]:
        return [_Files(self, self.request.name, [Group(source, "") for source in sources])]


def _names_of_an_episode(sources: Sequence[ArraySource], request: Request) -> set[str]:
    """The keys of the first file that looks like an episode. An earlier one may be damaged."""
    for source in sources[:_MOST_TRIED]:
        try:
            if {"action", "reward"} <= (names := top_names(source, request)):
                return names
        except LimitError:
            raise
        except DataError:
            continue
    return top_names(sources[0], request)


class _Files(GroupedEpisodes):
    spare_rows = 1

    def columns_of(self, arrays: Mapping[str, StoredArray], place: str) -> Columns:
        keys = rename_keys(arrays, self.request.options.rename)
        rows = arrays[keys["reward"]].shape[:1] if "reward" in keys else None
        names = {x.partition("/")[0] for x, key in keys.items() if arrays[key].shape[:1] == rows}
        roles = _observation_roles(names, keys) | _ROLES | {flag: flag for flag in _FLAGS}
        columns = Columns(arrays, roles, place, self.request, _FLAGS)
        meanings = {"is_terminal": "is 1 in the row of a terminal observation"}
        columns.warn_of(columns.doubtful_keys(), self.name, meanings)
        if not keys.keys() & {"discount", "is_terminal"}:
            self.request.warn(
                f"{self.name} has neither 'discount' nor 'is_terminal', so every episode is taken "
                "to be truncated, and row t to hold the action and reward that led to observation "
                "t. If an array is one of the two, name it with rename= (--rename)."
            )
        return columns

    def layout_of(self, columns: Columns) -> Layout:
        return columns.layout([path for path in columns.paths.values() if _is_observed(path)])

    def read(self, episode: Opened) -> RawEpisode:
        _, _, arrays, columns, rows = episode
        firsts, lasts, terminals = (self.flags(episode, flag) for flag in _FLAGS)
        is_cut_chunk = "stepid" in arrays and (lasts is None or not len(lasts))
        starts_elsewhere = firsts is not None and firsts.tolist() != [0]
        if is_cut_chunk or starts_elsewhere or _any_before(lasts, rows - 1):
            raise ValueError(
                "'is_first' and 'is_last' show that it isn't one episode from beginning to end. "
                "Chunks of a replay buffer, as DreamerV3 writes them, are not read."
            )
        stored = columns.read(arrays, 0, rows)
        self._check_placeholders(stored)
        if terminals is not None:
            stored[DISCOUNT] = self._terminated(stored[DISCOUNT], terminals)
        if ((stored[DISCOUNT][1:-1] == 0) & (stored[DISCOUNT][2:] != 0)).any():
            self.request.warn(
                f"{self.name}: steps follow a termination, but each file is read as one episode. "
                "If a file holds several, build rd.Episode objects from its arrays."
            )
        leaves = {path: x if _is_observed(path) else x[1:] for path, x in stored.items()}
        ending = ending_of(leaves[DISCOUNT], is_finished=lasts is None or len(lasts) > 0)
        return leaves, Entry(rows - 1, ending, info=columns.read_facts(arrays))

    def _check_placeholders(self, stored: Mapping[Path, Array]) -> None:
        firsts = (
            x[0]
            for path, x in stored.items()
            if path[0] in ("action", "reward") and x.dtype != TEXT
        )
        if self.request.options.format is None and any((np.abs(x * 1.0) > 0).any() for x in firsts):
            self.request.warn(
                f"{self.name}: row 0 holds an action or a reward. It is left out, since row "
                "t is taken to hold the action and reward that led to observation t. If that is "
                f"so, pass {format_advice('npz_episodes')}. If they follow the observation, pass "
                f"{format_advice('d4rl')}."
            )

    def _terminated(self, discounts: Array, terminals: Array) -> Array:
        if len(np.setdiff1d(np.flatnonzero(discounts[1:] == 0) + 1, terminals)):
            self.request.warn(
                f"{self.name}: a 'discount' is 0 where 'is_terminal' isn't set, and is taken for "
                "a termination. If it is a time limit, pass rename={'discount': 'infos/discount'} "
                "(--rename discount=infos/discount)."
            )
        discounts = discounts.copy()
        discounts[terminals] = 0
        return discounts


def _observation_roles(names: Collection[str], keys: Collection[str]) -> dict[str, str]:
    """`observation`; or, as Dreamer has it, all arrays of steps that are nothing else."""
    if any(key.partition("/")[0] == "observation" for key in keys):
        return {"observation": "observations"}
    others = {*_ROLES, *_FLAGS, _OF_THE_ACTION[1], "infos", "metadata"}
    observed = [
        name
        for name in {*names, *({"image"} & set(keys))} - others
        if not name.startswith("log_") and not may_bear_on_endings(name)
    ]
    if len(observed) > 1:
        return {name: f"observations/{name}" for name in observed}
    return dict.fromkeys(observed or ["observation"], "observations")


def _is_observed(path: Path) -> bool:
    return path[0] in ("observation", "extras") and path != _OF_THE_ACTION


def _any_before(rows: Array | None, row: int) -> bool:
    return rows is not None and bool((rows < row).any())
