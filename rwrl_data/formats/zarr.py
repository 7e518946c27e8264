"""The Zarr stores of Diffusion Policy and UMI: `data/` has all steps, and `meta/episode_ends` cuts.

Row t has observation t and action t. There is no final observation, and no flag.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from rwrl_data.files.bad_content import wrap_errors
from rwrl_data.files.container import KeyedContainer, StoredArray
from rwrl_data.files.locations import Location
from rwrl_data.files.zarr import GROUP_MARKS, ZarrStore
from rwrl_data.formats.arrays.columns import Columns
from rwrl_data.formats.arrays.flags import Cuts
from rwrl_data.formats.arrays.flat import FlatFile
from rwrl_data.formats.arrays.names import standard_name
from rwrl_data.formats.arrays.reader import ArrayReader, Part, top_names
from rwrl_data.formats.arrays.sources import ArraySource, OpenSource
from rwrl_data.formats.ending_keys import may_bear_on_endings
from rwrl_data.formats.request import Request
from rwrl_data.store.catalog import TRUNCATED
from rwrl_data.support.errors import DataError, counted

_ENDS = "meta/episode_ends"
_SUFFIXES = (".zarr", ".zarr.zip")
_UMI_POSE = re.compile(r"robot\d+_(eef_pos|eef_rot_axis_angle|gripper_width)")


class Zarr(ArrayReader):
    name, title, boundaries = "zarr", "Zarr", "at episode_ends"
    looks_like = f"a folder or .zarr.zip with {_ENDS}"
    default_images = "encoded"

    @classmethod
    def claims(cls, request: Request) -> bool:
        if request.arrays is not None or request.files == [request.single]:
            return request.single.name.lower().endswith(".zarr.zip")
        names = {file.name for file in request.files}
        may_be = bool(names & {"data", "zarr.json"}) or request.given.name.endswith(_SUFFIXES)
        return may_be and any((request.given / mark).exists() for mark in GROUP_MARKS)

    @classmethod
    def recognises(cls, source: ArraySource, names: Collection[str]) -> bool:
        return True

    @classmethod
    def suggested(cls, place: Location, names_within: Sequence[str]) -> Location | None:
        return place if place.name.lower().endswith(_SUFFIXES) else None

    def sources(self) -> Sequence[ArraySource]:
        name = self.request.name
        with wrap_errors(name):
            self._store = store = ZarrStore(self.request.single)
            arrays = store.arrays()
            if _ENDS not in arrays:
                raise DataError(
                    f"this Zarr store lacks {_ENDS}, which cuts the episodes. Open it with the "
                    "package zarr, build an rd.Episode for each episode, and pass them to rd.save."
                )
            self._ends = np.ravel(arrays[_ENDS][()])
            self._warn_of_missing_chunks([x for x in arrays if x.startswith(("data/", _ENDS))])
            steps = {x.removeprefix("data/"): arrays[x] for x in arrays if x.startswith("data/")}
            steps |= self._umi_actions(steps)
        return [OpenSource(name, KeyedContainer(steps, steps.__getitem__), store.files[0])]

    def parts_of(self, sources: Sequence[ArraySource]) -> Sequence[Part]:
        [source], request, self.files = sources, self.request, self._store.files
        with source.open() as container:
            arrays, roles = container.arrays(), _roles(top_names(source, request))
            required = ("observations", "actions")
            columns = Columns(arrays, roles, source.name, request, required=required)
            meanings = {"discount": "holds each step's discount, and 0 on a termination"}
            columns.warn_of(columns.doubtful_keys(), source.name, meanings)
            return [FlatFile(source, arrays, columns, self._cuts(columns.rows), request)]

    def _cuts(self, rows: int) -> Cuts:
        ends, name = self._ends, self.request.name
        if ends.dtype.kind not in "iu" or not len(ends):
            raise DataError(f"{name}: {_ENDS} holds no whole numbers, so there is no episode.")
        ends = ends.astype(np.int64)
        if len(odd := np.flatnonzero((np.diff(ends, prepend=0) < 0) | (ends > rows))):
            raise DataError(
                f"{name}: {_ENDS} must ascend up to the {counted(rows, 'row')} of data/, but "
                f"episode {odd[0]} ends at {ends[odd[0]]:,}."
            )
        if ends[-1] < rows:
            self.request.warn(
                f"{name}: {counted(rows - int(ends[-1]), 'row')} follow the last of {_ENDS}, and "
                "are read as an unfinished episode."
            )
        return Cuts.merged(Cuts.at(ends[ends > 0] - 1, TRUNCATED))

    def _warn_of_missing_chunks(self, keys: Sequence[str]) -> None:
        request = self.request
        for key in keys if not request.options.allow_missing or request.is_validating else ():
            if count := self._store.missing_chunks(key):
                request.warn(
                    f"{request.name}: {key!r} lacks {counted(count, 'chunk')}, which Zarr reads as "
                    "zeros or another fill value. If the copy is incomplete, fetch it again. If "
                    "the writer left out empty chunks, pass allow_missing=True (--allow-missing)."
                )

    def _umi_actions(self, steps: Mapping[str, StoredArray]) -> dict[str, StoredArray]:
        """UMI records no actions. Its own sampler makes them of the grippers' poses."""
        names = {*steps, *(self.request.options.rename or {}).values()}
        has_action = any(standard_name(x.partition("/")[0]) == "actions" for x in names)
        poses = list(filter(_UMI_POSE.fullmatch, steps))
        if has_action or not poses:
            return {}
        self.request.warn(
            f"{self.request.name} has no 'action', so as in UMI it is the step's own "
            f"{', '.join(poses)}, side by side."
        )
        action: Any = np.column_stack([steps[key][()] for key in poses])
        return {"action": action}


def _roles(names: Collection[str]) -> dict[str, str]:
    """Whatever is nothing else is part of the observation."""
    roles = {x: role for x in names if (role := standard_name(x)) in ("actions", "rewards")}
    roles |= {"discount": "discounts"} if "discount" in names else {}
    others = set(names) - {*roles, "infos", "metadata"}
    observed = (x for x in others if not may_bear_on_endings(x))
    return {name: f"observations/{name}" for name in observed} | roles
