"""V-D4RL's HDF5 files: flat arrays of dm_env's time steps, each with the action that led to it."""

from collections.abc import Collection, Sequence

import numpy as np

from rwrl_data.formats.arrays.columns import Columns
from rwrl_data.formats.arrays.flags import Cuts, scan
from rwrl_data.formats.arrays.flat import Alignment, FlatFile
from rwrl_data.formats.arrays.reader import Hdf5FolderReader, Part
from rwrl_data.formats.arrays.sources import ArraySource
from rwrl_data.formats.renaming import format_advice
from rwrl_data.formats.rwrl.record import FIRST, LAST
from rwrl_data.store.catalog import TRUNCATED, UNFINISHED
from rwrl_data.store.layout import REWARD
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import DataError

_ROLES = {
    "observation": "observations",
    "action": "actions",
    "reward": "rewards",
    "discount": "discounts",
    "step_type": "step_type",
}
_PEEKED_ROWS = 2000


class Vd4rl(Hdf5FolderReader):
    name, title, boundaries = "vd4rl", "V-D4RL", "by step_type"
    looks_like = "HDF5 files of observation, action, reward, discount and step_type"

    @classmethod
    def recognises(cls, source: ArraySource, names: Collection[str]) -> bool:
        if not set(names) == set(source.names) == _ROLES.keys():
            return False
        # Other programs have these names too, and align the rows in other ways. So it takes
        # pixels, or a last row with an action: where actions follow their row, that has none.
        with source.open() as container:
            arrays = container.arrays()
            if arrays.keys() != _ROLES.keys():
                return False
            types, actions = (arrays[key][:_PEEKED_ROWS] for key in ("step_type", "action"))
            return len(arrays["observation"].shape) > 2 or bool(
                actions[types.ravel() == LAST].any()
            )

    def parts_of(self, sources: Sequence[ArraySource]) -> Sequence[Part]:
        return [self._part(source) for source in sources]

    def _part(self, source: ArraySource) -> FlatFile:
        request, place = self.request, source.name
        with source.open() as container:
            arrays = container.arrays()
            columns = Columns(arrays, _ROLES, place, request, ["step_type"], _ROLES.values())
            if not columns.rows:
                raise DataError(f"{place}: the arrays have no rows.")
            keys = {path: key for key, path in columns.paths.items()}
            types, rewards = (
                np.concatenate([values for _, values in scan(arrays[key])])
                for key in (columns.by_role["step_type"], keys[REWARD])
            )
            cuts = self._cuts(types, place)
            part = FlatFile(source, arrays, columns, cuts, request, Alignment.ARRIVALS)
        if request.options.format is None and (np.abs(rewards[types == FIRST]) > 0).any():
            request.warn(
                f"{place}: an episode's first row holds a reward. It is left out, since a row is "
                "taken to hold the action and reward that led to its observation, as in V-D4RL. If "
                f"that is so, pass {format_advice('vd4rl')}. If they follow the observation, build "
                "rd.Episode objects from the arrays."
            )
        return part

    def _cuts(self, types: Array, place: str) -> Cuts:
        if len(odd := np.flatnonzero(~np.isin(types, (0, 1, 2)))):
            raise DataError(
                f"{place}, row {odd[0]}: 'step_type' is {types[odd[0]]}, not 0, 1 or 2."
            )
        firsts, lasts = np.flatnonzero(types == FIRST), np.flatnonzero(types == LAST)
        if len(unmarked := np.setdiff1d(np.r_[0, lasts + 1], np.r_[firsts, len(types)])):
            self.request.warn(
                f"{place}, row {unmarked[0]}: an episode lacks its first row. It is read as if it "
                "began there, so its timesteps and return are too low."
            )
        return Cuts.merged(Cuts.at(lasts, TRUNCATED), Cuts.at(firsts[firsts > 0] - 1, UNFINISHED))
