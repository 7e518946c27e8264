"""ManiSkill: a group traj_N for each episode, of T steps and T + 1 observations."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from rwrl_data.files.bad_content import read_object, wrap_errors
from rwrl_data.files.container import StoredArray
from rwrl_data.files.locations import Location
from rwrl_data.formats.arrays.columns import Columns
from rwrl_data.formats.arrays.grouped import Group, GroupedEpisodes, Opened, ending_of
from rwrl_data.formats.arrays.reader import ArrayReader, Part
from rwrl_data.formats.arrays.sources import ArraySource, natural_order
from rwrl_data.formats.reader import Reader
from rwrl_data.formats.renaming import rename_advice, rename_keys
from rwrl_data.store.catalog import Entry, RawEpisode
from rwrl_data.store.layout import DISCOUNT, Layout

_TRAJECTORY = re.compile(r"traj_\d+")
_FLAGS = ("terminated", "truncated")
_ROLES = {"obs": "observations", "actions": "actions", "rewards": "rewards"}


class ManiSkill(ArrayReader):
    name, title, boundaries = "maniskill", "ManiSkill", "one a trajectory"
    looks_like = "an HDF5 file with traj_0"
    allows_inner_terminals = True  # `terminated` is set on every step that ends in success.

    @classmethod
    def recognises(cls, source: ArraySource, names: Collection[str]) -> bool:
        return "actions" not in names and any(map(_TRAJECTORY.fullmatch, source.names))

    def parts_of(self, sources: Sequence[ArraySource]) -> Sequence[Part]:
        descriptions = [source.file and _description_of(source.file) for source in sources]
        self.sidecars = [file for file in descriptions if file]
        return [_Trajectories(self, *pair) for pair in zip(sources, descriptions, strict=True)]


def _description_of(file: Location) -> Location:
    description = file.parent / f"{os.path.splitext(file.name)[0]}.json"
    return description.pinned() if description.exists() else description


class _Trajectories(GroupedEpisodes):
    def __init__(self, reader: Reader, source: ArraySource, description: Location | None) -> None:
        names = sorted(filter(_TRAJECTORY.fullmatch, source.names), key=natural_order)
        super().__init__(reader, source.name, [Group(source, name) for name in names])
        self._infos: dict[str, Any] = {}
        if description and description.stamp:
            facts = read_object(description)
            with wrap_errors(description):
                self._infos = {f"traj_{x['episode_id']}": x for x in facts.pop("episodes", ())}
            self.metadata = {"maniskill": facts}

    def columns_of(self, arrays: Mapping[str, StoredArray], place: str) -> Columns:
        names = {x.partition("/")[0] for x in rename_keys(arrays, self.request.options.rename)}
        roles = _ROLES | {flag: flag for flag in _FLAGS}
        if "obs" not in names and "env_states" in names:  # As the demonstrations are published.
            roles["env_states"] = "observations"
            self.request.warn(
                f"{self.name} has no 'obs', so the simulator's 'env_states' are the observations. "
                f"If that is meant, pass {rename_advice(self.request, 'env_states', 'obs')}. "
                "ManiSkill's replay_trajectory adds others."
            )
        required = ("observations", "actions")
        columns = Columns(arrays, roles, place, self.request, _FLAGS, required, final_rows=1)
        meanings = {"terminated": "is 1 where a step ends it", "rewards": "holds the rewards"}
        columns.warn_of(columns.doubtful_keys(), self.name, meanings)
        return columns

    def layout_of(self, columns: Columns) -> Layout:
        return columns.layout([columns.paths[key] for key in columns.longer])

    def read(self, episode: Opened) -> RawEpisode:
        group, _, arrays, columns, rows = episode
        for key in columns.longer:
            if (found := arrays[key].shape[0]) != rows + 1:
                raise ValueError(f"{key!r} has {found:,} rows, but {rows:,} steps need one more.")
        leaves = columns.read(arrays, 0, rows)
        terminated, truncated = (self.flags(episode, flag) for flag in _FLAGS)
        if terminated is not None:
            leaves[DISCOUNT][terminated] = 0
        # A planner may go on past the time limit, so only the last step's flag ends the episode.
        ending = ending_of(leaves[DISCOUNT], is_finished=truncated is None or rows - 1 in truncated)
        info = self._infos.get(group.name, {}) | columns.read_facts(arrays)
        return leaves, Entry(rows, ending, info={**info, "trajectory": group.name})
